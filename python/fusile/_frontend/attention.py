"""Rewrites calls of attention in Dynamo's graph, so that they reach a fused kernel.

`flex_attention`, and on the CPU PyTorch's fused encoder layer, are spelled out, which the compiler then recognises.

The GPU's fused kernels refuse a mask that is not contiguous along the keys, and tracing then records attention as
float32 matrix products with the whole score matrix between them. Libraries often make such a mask only while they are
being compiled.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn.functional import scaled_dot_product_attention

from fusile._frontend.encoder_layer import spelled_encoder_layer
from fusile._pytorch.calls import CHECKPOINT, ENCODER_LAYER
from fusile._pytorch.flex import FLEX_ATTENTION, spelled_flex_attention
from fusile._pytorch.higher_order import REGION, body_at, graph_modules
from fusile._pytorch.sizes import is_known, is_known_contiguous


def _contiguous_along_keys(mask: torch.Tensor) -> torch.Tensor:
    """Dimensions that only repeat the mask still do, so the copy stays small."""
    distinct = [slice(1) if is_known(stride == 0) else slice(None) for stride in mask.stride()[:-1]]
    return mask[tuple(distinct)].contiguous().expand(mask.shape)


def _attention(*arguments: Any, **keywords: Any) -> torch.Tensor:
    named = _by_name(arguments, keywords)
    named["attn_mask"] = _contiguous_along_keys(named["attn_mask"])
    # The fused kernels interleave the heads, but the caller sees the layout of the matrix products.
    return scaled_dot_product_attention(**named).contiguous()


def _by_name(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    return {**dict(zip(names, arguments, strict=False)), **keywords}


def _is_held_back_by_its_mask(call: fx.Node, eager_random: bool) -> bool:
    named = _by_name(call.args, call.kwargs)
    # The fused kernels would draw other random numbers.
    if named.get("attn_mask") is None or (eager_random and named.get("dropout_p")):
        return False
    mask, result = named["attn_mask"].meta["example_value"], call.meta["example_value"]
    is_strided = mask.dim() > 0 and is_known(mask.stride(-1) != 1)
    return bool(mask.is_cuda and is_strided and is_known(result.stride(-2) == result.size(-1)))


def _spell_flex_attention_out(root: fx.GraphModule) -> None:
    """In branches and loops too, where PyTorch's reference would ignore the blocks of a mask."""
    for module in graph_modules(root):
        calls = [node for node in module.graph.nodes if node.target is FLEX_ATTENTION]
        for call in calls:
            call.target = spelled_flex_attention
        if calls:
            module.recompile()


def prefer_fused_attention(module: fx.GraphModule, eager_random: bool) -> None:
    """Rewrites Dynamo's graph in place, and the checkpoints and regions in it."""
    _spell_flex_attention_out(module)
    for region in (node for node in module.graph.nodes if node.target in (CHECKPOINT, REGION)):
        prefer_fused_attention(body_at(module, region.args[0]), eager_random)
    calls = module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
    targets = {call: _attention for call in calls if _is_held_back_by_its_mask(call, eager_random)}
    for call in module.graph.find_nodes(op="call_function", target=ENCODER_LAYER):
        result = call.meta["example_value"]
        if result.is_cpu and not result.is_nested and is_known_contiguous(result) and is_known(result.numel() > 0):
            targets[call] = spelled_encoder_layer
    for call, target in targets.items():
        call.target = target
    if targets:
        module.recompile()
