"""Forward-mode differentiation. A kernel reads a dual tensor's value alone, and Dynamo has no guard against one."""

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch.autograd import forward_ad


def may_meet_duals() -> bool:
    return forward_ad._current_level >= 0


def guard_on_dual_level() -> None:
    """What is being compiled is then not reused at another."""
    if torch._guards.TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
