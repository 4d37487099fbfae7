"""A tensor fusion compiler behind `torch.compile(backend="fusile")`."""

from fusile._diagnostics.explain import explain
from fusile._diagnostics.report import GraphBreak, Report
from fusile._diagnostics.source_lines import Line
from fusile._diagnostics.steps import Call, Kernel
from fusile._fusile import __version__, empty_cache
from fusile._pytorch.patches import replace_inductor

__all__ = [
    "Call",
    "GraphBreak",
    "Kernel",
    "Line",
    "Report",
    "__version__",
    "empty_cache",
    "explain",
    "replace_inductor",
]
