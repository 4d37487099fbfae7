"""A tensor fusion compiler behind `torch.compile(backend="fusile")`."""

from fusile._explain import explain
from fusile._fusile import empty_cache
from fusile._lines import Line
from fusile._report import Report
from fusile._steps import Call, Kernel

__all__ = ["Call", "Kernel", "Line", "Report", "empty_cache", "explain"]
