"""Forward-mode differentiation. A kernel reads a dual tensor's value alone, and Dynamo has no guard against one."""

from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch.autograd import forward_ad

from fusile._pytorch import Run


def may_meet_duals() -> bool:
    return forward_ad._current_level >= 0


def guard_on_dual_level() -> None:
    """What is being compiled is then not reused at another."""
    if torch._guards.TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def refusing_duals(run: Run) -> Run:
    """For `aot_compile`, whose guards are made before a backend can add to them."""

    def checked(arguments: list[Any]) -> object:
        if may_meet_duals() and any(_is_dual(each) for each in arguments):
            raise RuntimeError("A function from aot_compile cannot carry the tangents of forward-mode differentiation.")
        return run(arguments)

    checked._boxed_call = True
    return checked


def _is_dual(value: object) -> bool:
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
