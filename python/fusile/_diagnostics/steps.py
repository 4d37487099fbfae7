"""The steps of a report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from fusile._diagnostics.source_lines import Line


def _short(name: str) -> str:
    return name.split(".")[1] if name.startswith("aten.") else name


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True, kw_only=True)
class _Step:
    lines: list[Line] = field(default_factory=list)
    """The user's lines that it comes from."""
    bytes: int = 0
    """What it reads and writes, if it touches nothing twice."""
    follows: list[int] = field(default_factory=list)
    """The positions, among the report's steps, of those whose results it reads."""
    seconds: float | None = None
    """If it was measured."""
    shapes: str = ""
    """Of its result, or of its product's factors, such as "f32[8, 16] @ f32[16, 40]"."""
    flops: int = 0
    """The multiplications and additions of its products, convolutions and attention."""
    within: str = ""
    """The branch or loop whose body it is a part of, such as "while_loop". Its figures are then for one turn."""

    @property
    def rate(self) -> float | None:
        """If it was measured, its `flops` a second."""
        return self.flops / self.seconds if self.flops and self.seconds else None


@dataclass(frozen=True)
class Kernel(_Step):
    """One launch of generated code."""

    schedule: str
    """How it runs, such as "pointwise", "reduction" or "transpose"."""
    ops: list[str]
    """The operators that it computes, such as "aten.add.Tensor"."""
    source: str = field(repr=False)
    """Its LLVM IR or CUDA C++."""
    remark: str = ""
    """Why another schedule was passed over, or why its bytes are a guess."""
    knobs: dict[str, int] = field(default_factory=dict)
    """The numbers of its schedule. Their names may change between releases."""
    bandwidth: float | None = None
    """If it was measured, its bytes a second as a share of a copy's."""

    @property
    def title(self) -> str:
        counts = Counter(map(_short, self.ops))
        return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


@dataclass(frozen=True)
class Call(_Step):
    """An operator that is left to PyTorch."""

    name: str
    reason: str

    @property
    def title(self) -> str:
        return _short(self.name)


Step = Kernel | Call


@dataclass
class Alike:
    """Steps that do the same for the same lines, as those of equal layers do."""

    step: Step
    count: int = 0
    seconds: float = 0
    bytes: int = 0
    copy_seconds: float = 0
    follows: set[int] = field(default_factory=set)

    @property
    def kind(self) -> str:
        return self.step.schedule if isinstance(self.step, Kernel) else "ATen"

    @property
    def rate(self) -> str:
        return f"{self.count * self.step.flops / self.seconds / 1e9:,.1f}" if self.step.flops and self.seconds else ""

    @property
    def bandwidth(self) -> float | None:
        # A matrix product is bound by arithmetic.
        return self.copy_seconds / self.seconds if self.copy_seconds and self.kind != "matmul" else None


def gather_alike(steps: Sequence[Step]) -> list[Alike]:
    """In the order of their first steps. Their `follows` are positions in this list."""
    numbers: dict[object, int] = {}
    gathered: list[Alike] = []
    number_of_step = []
    for step in steps:
        key = (step.title, step.source if isinstance(step, Kernel) else step.bytes, step.shapes, tuple(step.lines))
        if (number := numbers.setdefault(key, len(gathered))) == len(gathered):
            gathered.append(Alike(step))
        number_of_step.append(number)
        alike = gathered[number]
        alike.count += 1
        alike.bytes += step.bytes
        alike.seconds += step.seconds or 0
        alike.copy_seconds += (step.seconds or 0) * (step.bandwidth or 0) if isinstance(step, Kernel) else 0
        alike.follows.update(number_of_step[earlier] for earlier in step.follows)
    return gathered
