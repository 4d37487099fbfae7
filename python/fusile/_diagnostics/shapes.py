"""The shapes and the arithmetic of an ATen graph's nodes, at the sizes of the traced call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from fusile._pytorch.sizes import example_of

aten = torch.ops.aten

# PyTorch counts only the GPU's, which take the same tensors first.
_COUNTED_AS = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}
_WITH_ADDEND = (aten.addmm.default, aten.baddbmm.default)


def flops_of(node: fx.Node) -> int:
    packet: Any = getattr(node.target, "overloadpacket", None)
    count: Any = flop_registry.get(_COUNTED_AS.get(packet, packet))
    if count is None:
        return 0

    def concrete(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return torch.empty([*map(example_of, value.shape)], device="meta") if is_tensor else example_of(value)

    traced: Any = *fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"]), node.meta["val"]
    arguments, keywords, result = fx.node.map_aggregate(traced, concrete)
    if "scaled_dot_product" in packet.__name__:
        # PyTorch 2.11 counts no heads that share their keys.
        at = int("backward" in packet.__name__)
        heads = arguments[at].shape[:-2]
        repeated = (each.new_empty(*heads, *each.shape[-2:]) for each in arguments[at + 1 : at + 3])
        arguments = *arguments[: at + 1], *repeated, *arguments[at + 3 :]
    return int(count(*arguments, **keywords, out_val=result))


def shapes_of(nodes: Sequence[fx.Node]) -> str:
    """Of the factors of the largest product among them, or else of the last result."""
    product = max(nodes, key=flops_of, default=None)
    if product is not None and flops_of(product):
        return " @ ".join(_shape_of(each) for each in product.args[product.target in _WITH_ADDEND :][:2])
    return next(filter(None, map(_shape_of, sorted(nodes, reverse=True))), "")


def _shape_of(node: Any) -> str:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, list | tuple) and value else value
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return ""
    dtype = str(value.dtype).removeprefix("torch.")
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        dtype = dtype.replace(long, short)
    return f"{dtype}{list(value.shape)}"
