"""What a CUDA graph can stand in for."""

import re

import torch
from torch import fx

from fusile import _pytorch
from fusile._fusile import Function

aten = torch.ops.aten

# A capture that fails can leave PyTorch's generator unusable, so only calls that never wait for the GPU are tried.
_LIBRARY_CALLS = re.compile(
    r"aten\.((add|b|badd|_scaled_|_int_)?b?mm|convolution(_backward)?|_scaled_dot_product_\w+|sort|topk"
    r"|native_dropout(_backward)?|rand(n|int)?(_like)?|uniform|normal_functional)\.\w+"
)
_DROPOUT_ARGUMENTS: dict[object, int] = {
    aten._scaled_dot_product_efficient_attention.default: 5,
    aten._scaled_dot_product_efficient_attention_backward.default: 9,
}


def device_of(module: fx.GraphModule) -> torch.device | None:
    """The first GPU that the graph uses."""
    devices = (node.meta["val"].device for node in module.graph.nodes if isinstance(node.meta.get("val"), torch.Tensor))
    return next((device for device in devices if device.type == _pytorch.capture.DEVICE_TYPE), None)


def obstacle_to_capture(module: fx.GraphModule, function: Function) -> str | None:
    """Why replaying the launches of one call would not be the same as making the next."""
    device = device_of(module)
    if device is None:
        return "nothing runs on a GPU"
    if unknown := [name for name in function.library_calls if not _LIBRARY_CALLS.fullmatch(name)]:
        return f"{unknown[0]} may wait for the GPU, or do work on the host"
    is_elsewhere = any("source" in step and torch.device(step["device"]) != device for step in function.steps)
    if is_elsewhere:
        return f"kernels run on other devices than {device}"
    return next(filter(None, (_obstacle_in(node, device) for node in module.graph.nodes)), None)


def _obstacle_in(node: fx.Node, device: torch.device) -> str | None:
    value = node.meta.get("val")
    if node.meta.get("unbacked_bindings") or node.target is aten._local_scalar_dense.default:
        return f"the host reads the result of {node.target}"
    if (dropout := _DROPOUT_ARGUMENTS.get(node.target)) and any(node.args[dropout : dropout + 1]):
        return "the memory-efficient attention keeps its dropout's seed elsewhere when it is captured"
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_random and isinstance(value, torch.Tensor) and value.device != device:
        return f"{node.target} draws numbers that are not on {device}"
    if node.op == "placeholder" and node.users and not isinstance(value, int | torch.SymInt):
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_complex():
            return f"the input {node} is not a tensor that kernels can hold"
        if value.device != device:
            return f"the input {node} is not on {device}"
    return None


def pinned_inputs(module: fx.GraphModule) -> set[int]:
    """The inputs that no copy can stand in for: they are written, or more of their storage is seen than they cover."""
    seen_whole = {
        _pytorch.storage_of(node.args[0].meta["val"])
        for node in module.graph.nodes
        if node.target is aten.copy_.default or re.search("as_strided|view.dtype", str(node.target))
    }
    values = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return {
        position
        for position, value in enumerate(values)
        if isinstance(value, torch.Tensor) and _pytorch.storage_of(value) in seen_whole
    }
