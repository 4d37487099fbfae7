"""The `mode` and `options` arguments of `torch.compile`."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from fusile._frontend.graph_pass import GraphPass
from fusile._pytorch import inductor_options

DEFAULT_TUNING_SECONDS = 20.0
MATMULS = ("auto", "generated", "aten")

# A mode is only a name for some options.
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"tuning_seconds": DEFAULT_TUNING_SECONDS, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"tuning_seconds": DEFAULT_TUNING_SECONDS},
    "lite": {"matmul": "aten", "eager_random": True},
}
# The flags of Inductor's that have a meaning here: the option, and its values for False and for True.
_INDUCTOR_FLAGS: dict[str, tuple[str, object, object]] = {
    "triton.cudagraphs": ("cuda_graphs", False, True),
    "freezing": ("freeze", False, True),
    "fallback_random": ("eager_random", False, True),
    "max_autotune": ("tuning_seconds", None, DEFAULT_TUNING_SECONDS),
}

log = logging.getLogger("fusile")
_noticed: set[str] = set()


@dataclass(frozen=True)
class Options:
    graph_pass: GraphPass | None = None
    eager_random: bool = False
    verify: bool = False
    freeze: bool = False
    cuda_graphs: bool = False
    matmul: str = "auto"
    tuning_seconds: float | None = None
    tuning_file: str | os.PathLike[str] | None = None
    tuning_log: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self._require("graph_pass", callable(self.graph_pass), "callable")
        for name in ("eager_random", "verify", "freeze", "cuda_graphs"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("tuning_seconds", type(self.tuning_seconds) in (int, float), "a number")
        for name in ("tuning_file", "tuning_log"):
            self._require(name, isinstance(getattr(self, name), str | os.PathLike), "a path")
        if self.matmul not in MATMULS:
            raise ValueError(f"The option 'matmul' must be one of {_listed(MATMULS)}, not {self.matmul!r}.")
        if not 0 <= self.search_seconds < math.inf:
            raise ValueError(f"The option 'tuning_seconds' must be finite and at least 0, not {self.tuning_seconds}.")

    @property
    def tunes(self) -> bool:
        return any(option is not None for option in (self.tuning_seconds, self.tuning_file, self.tuning_log))

    @property
    def search_seconds(self) -> float:
        return DEFAULT_TUNING_SECONDS if self.tuning_seconds is None else self.tuning_seconds

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds and (value := getattr(self, name)) is not None:
            raise TypeError(f"The option {name!r} must be {wanted}, not {type(value).__name__}.")


class Debug(NamedTuple):
    """What tests force: random plans and schedules, one kind of those, or a cost model that always or never fuses."""

    schedule_seed: int | None = None
    schedule_kind: str = ""
    always_fuse: bool | None = None


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    """Fusile's own options overrule Inductor's, and those the mode."""
    others = {str(name).replace("-", "_"): value for name, value in (options or {}).items()}
    mode = others.pop("mode", mode)
    if mode is not None and mode not in tuple(MODES):
        raise ValueError(f"Fusile has no mode {mode!r}. Valid modes: {_listed(tuple(MODES))}.")
    names = tuple(field.name for field in fields(Options))
    own = {name: others.pop(name) for name in names if name in others}

    def take_flag(name: str) -> bool:
        if not isinstance(value := others.pop(name, False), bool):
            raise TypeError(f"The option {name!r} must be True or False, not {type(value).__name__}.")
        return value

    flags = {option: values[take_flag(name)] for name, (option, *values) in _INDUCTOR_FLAGS.items() if name in others}
    parsed = Options(**{**MODES[mode or "default"], **flags, **own})
    # Timings vary from run to run, and so would the kernels and their rounding.
    if take_flag("deterministic") and parsed.tunes:
        parsed = replace(parsed, tuning_seconds=0)
    _ignore(set(others), ("mode", *names))
    return parsed


def _ignore(names: set[str], valid: tuple[str, ...]) -> None:
    if not (new := tuple(sorted(names - _noticed))):
        return
    if unknown := set(new) - inductor_options():
        raise ValueError(f"Fusile has no option {min(unknown)!r}, nor has Inductor. Valid options: {_listed(valid)}.")
    _noticed.update(new)
    log.warning("ignoring options of Inductor's that have no meaning here: %s", _listed(new))


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
