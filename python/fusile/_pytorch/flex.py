"""The operator behind `flex_attention`, and what eager runs for it."""

from typing import Any

import torch
import torch._dynamo._trace_wrapped_higher_order_op
from torch._higher_order_ops.flex_attention import _permute_strides, flex_attention, math_attention

from fusile._pytorch.block_mask import with_blocks_in_mask_mod

FLEX_ATTENTION = flex_attention


def _zeros_and_scatter(sizes: list[int], indices: list[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    """The gradient of a tensor that a score is indexed from."""
    return values.new_zeros(sizes).index_put(tuple(indices), values, accumulate=True) if indices else values.sum()


FLEX_DECOMPOSITIONS = {torch.ops.flex_lib.zeros_and_scatter.default: _zeros_and_scatter}


def _laid_out_like(x: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """PyTorch's own function writes through `as_strided`, whose gradient takes a further copy."""
    return torch.empty_like(_permute_strides(x.new_empty(x.shape), model.stride())).copy_(x)


def _with_gradient_laid_out_alike(x: torch.Tensor) -> torch.Tensor:
    view = x.view_as(x)
    if view.requires_grad:
        view.register_hook(lambda gradient: _laid_out_like(gradient, x))
    return view


def spelled_flex_attention(*arguments: Any) -> Any:
    factors = arguments[:3]
    # Autocast acts on the queries, keys and values, and on nothing within.
    device = arguments[0].device.type
    if torch.is_autocast_enabled(device):
        factors = tuple(x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in factors)
    with torch.autocast(device, enabled=False):
        query, key, value = map(_with_gradient_laid_out_alike, factors)
        score_mod, block_mask = arguments[3], with_blocks_in_mask_mod(arguments[4], query, key)
        result, *statistics = math_attention(query, key, value, score_mod, block_mask, *arguments[5:])
    return _laid_out_like(result, factors[0]), *statistics
