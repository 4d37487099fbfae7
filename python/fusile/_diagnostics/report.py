"""What `explain` returns."""

import html
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fusile._diagnostics.html import render_page
from fusile._diagnostics.steps import Call, Kernel, Step, counted, gather_alike
from fusile._files import write_whole


@dataclass(frozen=True, repr=False)
class Report:
    """What Fusile made of a function. It prints as a table, and shows as a page in a notebook."""

    steps: list[Step]
    """The kernels and the calls that are left to PyTorch, in the order that they run."""
    refusals: list[str]
    """Why neighbouring kernels were not fused, and at which lines."""
    compile_seconds: float
    """Fusile's own share of the first call, without PyTorch's tracing."""
    copy_rates: dict[str, float] = field(default_factory=dict)
    """If it was measured, the bytes a second that a copy moves, by device."""
    uncaptured: list[str] = field(default_factory=list)
    """Where CUDA graphs were asked for, why each graph that runs without them does."""

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    @property
    def fallbacks(self) -> list[str]:
        """The name of each of the calls, such as "aten.mm.default"."""
        return [call.name for call in self.calls]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs no other file."""
        write_whole(Path(path), self._page())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        page = html.escape(self._page())
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'

    def __repr__(self) -> str:
        return "\n".join([*self._details(), self._totals()] if self.copy_rates else [*self._summary(), self._totals()])

    def _page(self) -> str:
        return render_page(self.steps, self.refusals, self._totals(), self.copy_rates)

    def _totals(self) -> str:
        counts = f"{counted(len(self.kernels), 'kernel')}, {counted(len(self.calls), 'fallback')}"
        notes = "".join(f". No CUDA graph where {reason}" for reason in self.uncaptured)
        return f"{counts}, compiled in {self.compile_seconds:.3f} s{notes}"

    def _summary(self) -> list[str]:
        rows = Counter(
            (kernel.schedule, kernel.title + (f" ({kernel.remark})" if kernel.remark else ""))
            for kernel in self.kernels
        )
        rows.update(("ATen", call.title) for call in self.calls)
        table = [("calls", "schedule", "operators"), *((str(count), *row) for row, count in rows.items())]
        width = max(len(schedule) for _, schedule, _ in table)
        return [f"{count:>5}  {schedule:<{width}}  {ops}" for count, schedule, ops in table]

    def _details(self) -> list[str]:
        lines = [f"{'calls':>5}{'ms':>9}{'MB':>9}{'of copy':>9}  {'schedule':<10}  operators"]
        for alike in sorted(gather_alike(self.steps), key=lambda each: -each.seconds):
            step = alike.step
            share = "" if alike.bandwidth is None else f"{alike.bandwidth:.0%}"
            figures = f"{alike.count:5}{alike.seconds * 1e3:9.3f}{alike.bytes / 1e6:9.2f}{share:>9}"
            lines.append(f"{figures}  {alike.kind:<10}  {step.title}")
            notes = [*map(str, step.lines), step.remark if isinstance(step, Kernel) else step.reason]
            lines += [f"{'':46}{note}" for note in notes if note]
        return lines + [f"not fused: {refusal}" for refusal in self.refusals]
