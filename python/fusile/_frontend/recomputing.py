"""What the passes that keep large tensors from being saved ask of a joint graph."""

import math
from typing import Any

import torch
from torch import fx

from fusile._pytorch.calls import operators
from fusile._pytorch.partition import is_in_backward
from fusile._pytorch.sizes import example_of

COPIES = frozenset(operators("_to_copy clone"))
MASKS = frozenset(operators("masked_fill.Scalar masked_fill.Tensor where.self"))
_CHEAP = frozenset(
    operators(
        "full full_like ones ones_like new_ones new_zeros new_full zeros zeros_like tril triu embedding repeat "
        "_unsafe_view constant_pad_nd copy index.Tensor"
    )
).union(COPIES, MASKS)


def forward_users(node: fx.Node) -> list[fx.Node]:
    return [
        user for user in node.users if not is_in_backward(user) and not isinstance(user.meta.get("val"), torch.SymInt)
    ]


def elements_of(node: fx.Node) -> int:
    value = node.meta.get("val")
    return int(math.prod(map(example_of, value.shape))) if isinstance(value, torch.Tensor) else 0


def is_cheap(node: fx.Node) -> bool:
    target: Any = node.target
    if not isinstance(node.meta.get("val"), torch.Tensor) or node.op != "call_function" or node.is_impure():
        return False
    is_pointwise = torch.Tag.pointwise in getattr(target, "tags", ()) or getattr(target, "is_view", False)
    return is_pointwise or target in _CHEAP or target is torch.ops.fusile.uniform.default
