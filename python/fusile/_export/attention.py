"""Attention on a GPU, as an operator that Fusile generates at all sizes.

PyTorch would choose among its libraries by the example's sizes and alignment, and hold every call to those.
"""

import math

import torch
from torch import fx

from fusile._pytorch.retracing import copy_of

aten = torch.ops.aten


def choose_no_library(module: fx.GraphModule) -> None:
    """Rewrites a copy of an ExportedProgram's graph in place. Its regions are still shared, so they are replaced."""
    for call in module.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        if (result := call.meta["val"]).is_cuda:
            call.target, call.kwargs = _attention, {**call.kwargs, "dtype": result.dtype, "order": result.dim_order()}
    for name, region in list(module.named_children()):
        if isinstance(region, fx.GraphModule):
            choose_no_library(own := copy_of(region))
            setattr(module, name, own)
    module.recompile()


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dtype: torch.dtype,
    order: tuple[int, ...],
) -> torch.Tensor:
    """The result's dimensions lie in `order`, since the program's views of it rely on that."""
    mask = attn_mask
    # Autocast casts the operands of the operator that this replaces, and nothing inside it.
    query, key, value = (each.to(dtype) for each in (query, key, value))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=dtype, device=query.device))
    elif mask is not None and torch.is_autocast_enabled(query.device.type):
        mask = mask.to(dtype)
    with torch.autocast(query.device.type, enabled=False):
        if dropout_p == 0 and _has_usual_form(query, key, value):
            mask = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
            result = aten._scaled_dot_product_efficient_attention(
                query, key, value, mask, False, 0.0, is_causal, scale=scale
            )[0]
        else:
            result = aten._scaled_dot_product_attention_math(
                query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )[0]
    laid_out = torch.permute(result, order).contiguous()
    return laid_out.permute([order.index(dim) for dim in range(laid_out.dim())])


def _has_usual_form(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """As src/frontend/aten/attention.cpp takes it. Comparing open sizes makes them one."""
    if query.dtype == torch.float64 or not query.dim() == key.dim() == value.dim() == 4:
        return False
    return key.shape == value.shape and key.size(0) == query.size(0) and query.size(1) % key.size(1) == 0
