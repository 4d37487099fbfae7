"""A tensor fusion compiler behind `torch.compile(backend="fusile")`."""

from fusile._explain import explain
from fusile._report import Kernel, Report

__all__ = ["Kernel", "Report", "explain"]
