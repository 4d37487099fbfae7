"""The `mode` and `options` arguments of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fusile._graph_pass import GraphPass

MODES = ("default",)


@dataclass(frozen=True)
class Options:
    graph_pass: GraphPass | None = None

    def __post_init__(self) -> None:
        if self.graph_pass is not None and not callable(self.graph_pass):
            raise TypeError(f"The option 'graph_pass' must be callable, not {type(self.graph_pass).__name__}.")


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode is not None and mode not in MODES:
        raise ValueError(f"Fusile has no mode {mode!r}. Valid modes: {_listed(MODES)}.")
    names = tuple(field.name for field in fields(Options))
    for name in options or {}:
        if name not in names:
            raise ValueError(f"Fusile has no option {name!r}. Valid options: {_listed(names)}.")
    return Options(**(options or {}))


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
