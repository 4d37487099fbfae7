"""A tensor fusion compiler behind `torch.compile(backend="fusile")`."""

from fusile._diagnostics.explain import explain
from fusile._diagnostics.report import Report
from fusile._diagnostics.source_lines import Line
from fusile._diagnostics.steps import Call, Kernel
from fusile._fusile import empty_cache

__all__ = ["Call", "Kernel", "Line", "Report", "empty_cache", "explain"]
