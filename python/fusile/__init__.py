"""A tensor fusion compiler behind `torch.compile(backend="fusile")`."""

import importlib
from typing import TYPE_CHECKING, Any

from fusile._fusile import __version__, empty_cache
from fusile._model import Model, load

if TYPE_CHECKING:
    from fusile._diagnostics.explain import explain
    from fusile._diagnostics.report import GraphBreak, Report
    from fusile._diagnostics.source_lines import Line
    from fusile._diagnostics.steps import Call, Kernel
    from fusile._export.export import export
    from fusile._pytorch.patches import replace_inductor

__all__ = [
    "Call",
    "GraphBreak",
    "Kernel",
    "Line",
    "Model",
    "Report",
    "__version__",
    "empty_cache",
    "explain",
    "export",
    "load",
    "replace_inductor",
]

# These import PyTorch, which `load` must work without.
_MODULES = {
    "Call": "_diagnostics.steps",
    "GraphBreak": "_diagnostics.report",
    "Kernel": "_diagnostics.steps",
    "Line": "_diagnostics.source_lines",
    "Report": "_diagnostics.report",
    "explain": "_diagnostics.explain",
    "export": "_export.export",
    "replace_inductor": "_pytorch.patches",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fusile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fusile.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
