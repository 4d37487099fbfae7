"""The one operator that `nn.TransformerEncoderLayer` calls for inference, spelled out so that it is compiled."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from fusile._pytorch.calls import ENCODER_LAYER

# The `mask_type` of a mask of padding, which is by entry of the batch and key.
_PADDING = 1


def spelled_encoder_layer(*arguments: Any) -> Any:
    # Autocast would act on each step, which it does not in eager.
    return ENCODER_LAYER(*arguments) if torch.is_autocast_enabled("cpu") else _layer(*arguments)


def _layer(x: torch.Tensor, width: int, heads: int, *rest: Any) -> torch.Tensor:
    into_heads, out_of_heads, (uses_gelu, norms_first, epsilon) = rest[0:2], rest[2:4], rest[4:7]
    norms, widening, narrowing, (mask, mask_type) = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:]

    def attend(x: torch.Tensor) -> torch.Tensor:
        queries, keys, values = F.linear(x, *into_heads).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (queries * (width // heads) ** -0.5) @ keys.mT
        if mask is not None:
            # Unlike the module's other path, this one takes any number but zero to hide a key.
            hidden = mask[:, None, None] if mask_type == _PADDING else mask
            scores = scores.masked_fill(hidden != 0, -math.inf)
        return F.linear((scores.softmax(-1) @ values).transpose(1, 2).flatten(2), *out_of_heads)

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        wide = F.linear(x, *widening)
        return F.linear(F.gelu(wide) if uses_gelu else wide.relu(), *narrowing)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norms_first:
            x = block(F.layer_norm(x, (width,), weight, bias, epsilon)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), weight, bias, epsilon)
    return x
