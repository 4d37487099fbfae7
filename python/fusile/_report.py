"""What `explain` returns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Kernel:
    """One launch of generated code."""

    schedule: str
    """How it runs, such as "pointwise", "reduction" or "transpose"."""
    ops: list[str]
    """The operators that it computes, such as "aten.add.Tensor"."""
    source: str = field(repr=False)
    """Its LLVM IR or CUDA C++."""
    remark: str = ""
    """Why another schedule was passed over, if one was."""


@dataclass(frozen=True, repr=False)
class Report:
    """What Fusile made of a function. It prints as a table."""

    kernels: list[Kernel]
    """In the order that they run."""
    fallbacks: list[str]
    """The name of each call that is left to ATen, such as "aten.mm.default", in the order that they run."""
    compile_seconds: float
    """Fusile's own share of the first call, without PyTorch's tracing."""

    def __repr__(self) -> str:
        rows = Counter((kernel.schedule, _describe(kernel)) for kernel in self.kernels)
        rows.update(("ATen", _short(name)) for name in self.fallbacks)
        table = [("calls", "schedule", "operators"), *((str(count), *row) for row, count in rows.items())]
        width = max(len(schedule) for _, schedule, _ in table)
        lines = [f"{count:>5}  {schedule:<{width}}  {ops}" for count, schedule, ops in table]
        totals = f"{_counted(len(self.kernels), 'kernel')}, {_counted(len(self.fallbacks), 'fallback')}"
        return "\n".join([*lines, f"{totals}, compiled in {self.compile_seconds:.3f} s"])


def _short(name: str) -> str:
    return name.split(".")[1] if name.startswith("aten.") else name


def _summarise(ops: Iterable[str]) -> str:
    counts = Counter(map(_short, ops))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def _describe(kernel: Kernel) -> str:
    return _summarise(kernel.ops) + (f" ({kernel.remark})" if kernel.remark else "")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
