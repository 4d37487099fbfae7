"""The `mode` and `options` arguments of `torch.compile`."""

from collections.abc import Mapping

MODES = ("default",)
OPTIONS: tuple[str, ...] = ()


def check_options(mode: str | None, options: Mapping[str, object] | None) -> None:
    if mode is not None and mode not in MODES:
        raise ValueError(f"Fusile has no mode {mode!r}. Valid modes: {_listed(MODES)}.")
    for name in options or {}:
        if name not in OPTIONS:
            raise ValueError(f"Fusile has no option {name!r}. Valid options: {_listed(OPTIONS)}.")


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names)) or "none"
