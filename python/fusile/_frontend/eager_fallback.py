"""When one of Dynamo's graphs, or one call of it, is left to eager."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusile._fusile import OverlapError, obstacle_on_gpu
from fusile._pytorch import is_saving
from fusile._pytorch.forward_ad import may_meet_duals
from fusile._pytorch.higher_order import in_eager
from fusile._pytorch.tensors import is_fake, placement_of, storage_of
from fusile._pytorch.tracing import Traced

log = logging.getLogger("fusile")


def obstacle_in(module: fx.GraphModule) -> str | None:
    """Why the graph cannot be compiled, as far as that shows before tracing it."""
    if may_meet_duals():
        return "forward-mode differentiation is on"
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    devices = {value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
    return next(filter(None, map(_obstacle_on, devices)), None)


@functools.cache
def _obstacle_on(device: torch.device) -> str | None:
    # PyTorch for ROCm calls its devices "cuda" too.
    obstacle = "Fusile generates no code for ROCm" if torch.version.hip else obstacle_on_gpu(device.index or 0)
    return obstacle and f"it uses {device}, and {obstacle}"


def uncompiled(module: fx.GraphModule, reason: str) -> Callable[..., Any]:
    log.warning("a graph runs in eager, since %s", reason)
    return in_eager(module)


def unless_inputs_overlap(traced: Traced, module: fx.GraphModule) -> Callable[..., Any]:
    """Tracing has lost the order of reads and writes, which matters if a call's inputs overlap in a new way."""
    if not traced.writes or is_saving():
        return traced.run
    traced_sharing: list[object] = []

    @functools.cache
    def eager() -> Callable[..., Any]:
        log.warning("a call runs in eager, since its inputs overlap otherwise than those that it was compiled for")
        return in_eager(module)

    def run(*arguments: Any) -> Any:
        if traced.merges_inputs and not any(map(is_fake, arguments)):
            sharing = _sharing_of(arguments)
            traced_sharing[:] = traced_sharing or sharing
            if sharing != traced_sharing:
                return eager()(*arguments)
        try:
            return traced.run(*arguments)
        except OverlapError:
            pass
        return eager()(*arguments)

    return run


def _sharing_of(arguments: Sequence[Any]) -> list[object]:
    """Which tensors share a storage, and how they and their bases lie in it."""
    groups: dict[int, list[tuple[int, torch.Tensor]]] = {}
    for position, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor) and argument.layout == torch.strided:
            groups.setdefault(storage_of(argument), []).append((position, argument))
    shared = (group for group in groups.values() if len(group) > 1)
    return [[(position, placement_of(tensor)) for position, tensor in group] for group in shared]
