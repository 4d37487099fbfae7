"""What `explain` returns."""

import html
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fusile._diagnostics.html import render_page
from fusile._diagnostics.source_lines import Line
from fusile._diagnostics.steps import Call, Kernel, Step, counted, gather_alike
from fusile._files import write_whole


class GraphBreak(NamedTuple):
    """A place where Dynamo gave up, so that Python runs in eager."""

    reason: str
    line: Line | None
    skips_function: bool
    """Whether a whole function runs in eager because of it, as when the break is inside a loop."""

    def __str__(self) -> str:
        skipped = ". The function around it runs in eager" * self.skips_function
        return f"{self.line or 'At an unknown line'}\n    {self.reason}{skipped}"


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
    graphs: int = 0
    """How many graphs Dynamo made."""
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    outside_seconds: float = 0
    """What the call spent neither in a graph nor in compiling."""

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
        breaks = [f"  {each}" for each in self.graph_breaks]
        table = self._details() if self.copy_rates else self._summary()
        return "\n".join([self._coverage(), *breaks, *table, self._totals()])

    def _coverage(self) -> str:
        breaks = f"{counted(len(self.graph_breaks), 'graph break')}, {counted(self.graphs, 'graph')}"
        inside = f", {sum(step.seconds or 0 for step in self.steps) * 1e3:.1f} ms inside" if self.copy_rates else ""
        return f"{breaks}, {self.outside_seconds * 1e3:.1f} ms outside graphs{inside}"

    def _page(self) -> str:
        return render_page(
            self._coverage(), [*map(str, self.graph_breaks)], self.steps, self.refusals, self._totals(), self.copy_rates
        )

    def _totals(self) -> str:
        counts = f"{counted(len(self.kernels), 'kernel')}, {counted(len(self.calls), 'fallback')}"
        notes = "".join(f". No CUDA graph where {reason}" for reason in self.uncaptured)
        return f"{counts}, compiled in {self.compile_seconds:.3f} s{notes}"

    def _summary(self) -> list[str]:
        rows = Counter((each.schedule, each.shapes, _noted(each, each.remark)) for each in self.kernels)
        rows.update(("ATen", call.shapes, _noted(call)) for call in self.calls)
        table = [("calls", "schedule", "shapes", "operators"), *((str(count), *row) for row, count in rows.items())]
        first, second = (max(len(row[column]) for row in table) for column in (1, 2))
        return [f"{count:>5}  {schedule:<{first}}  {shapes:<{second}}  {ops}" for count, schedule, shapes, ops in table]

    def _details(self) -> list[str]:
        lines = [f"{'calls':>5}{'ms':>9}{'MB':>9}{'of copy':>9}{'GFLOP/s':>11}  {'schedule':<10}  operators"]
        for alike in sorted(gather_alike(self.steps), key=lambda each: -each.seconds):
            step = alike.step
            share = "" if alike.bandwidth is None else f"{alike.bandwidth:.0%}"
            figures = f"{alike.count:5}{alike.seconds * 1e3:9.3f}{alike.bytes / 1e6:9.2f}{share:>9}{alike.rate:>11}"
            lines.append(f"{figures}  {alike.kind:<10}  {_noted(step)}")
            notes = [step.shapes, *map(str, step.lines), step.remark if isinstance(step, Kernel) else step.reason]
            lines += [f"{'':57}{note}" for note in notes if note]
        return lines + [f"not fused: {refusal}" for refusal in self.refusals]


def _noted(step: Step, remark: str = "") -> str:
    notes = "; ".join(filter(None, [step.within and f"in {step.within}", remark]))
    return f"{step.title} ({notes})" if notes else step.title
