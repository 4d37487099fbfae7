"""The one operator that `nn.TransformerEncoderLayer` calls for inference, spelled out so that it is compiled."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from fusile._pytorch.calls import ENCODER_LAYER
from fusile._pytorch.tracing import positional_names

# The `mask_type` of a mask of padding, which is by entry of the batch and key.
_PADDING = 1
_PARAMETERS = positional_names(torch.ops.aten._transformer_encoder_layer_fwd.default)


def spelled_encoder_layer(*arguments: Any, **keywords: Any) -> Any:
    # Autocast would act on each step, which it does not in eager.
    if torch.is_autocast_enabled("cpu"):
        return ENCODER_LAYER(*arguments, **keywords)
    return _layer(dict(zip(_PARAMETERS, arguments, strict=False)) | keywords)


def _layer(given: Mapping[str, Any]) -> torch.Tensor:
    width, heads, mask = given["embed_dim"], given["num_heads"], given.get("mask")

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return F.linear(x, given[name.format("weight")], given[name.format("bias")])

    def normalised(x: torch.Tensor, number: int) -> torch.Tensor:
        return F.layer_norm(x, (width,), given[f"norm_weight_{number}"], given[f"norm_bias_{number}"], given["eps"])

    def attend(x: torch.Tensor) -> torch.Tensor:
        queries, keys, values = torch.unflatten(linear(x, "qkv_{}"), -1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (queries * (width // heads) ** -0.5) @ keys.mT
        if mask is not None:
            # Unlike the module's other path, this one takes any number but zero to hide a key.
            hidden = mask[:, None, None] if given.get("mask_type") == _PADDING else mask
            scores = scores.masked_fill(hidden != 0, -math.inf)
        return linear((scores.softmax(-1) @ values).transpose(1, 2).flatten(2), "proj_{}")

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        wide = linear(x, "ffn_{}_1")
        return linear(F.gelu(wide) if given["use_gelu"] else wide.relu(), "ffn_{}_2")

    x: torch.Tensor = given["src"]
    for number, block in enumerate((attend, feed_forward), 1):
        x = block(normalised(x, number)) + x if given["norm_first"] else normalised(block(x) + x, number)
    return x
