"""The operators that are traced as others. Each costs Python time per node, so common ones are lowered in C++."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusile import _random
from fusile._alignment import ALIGNED_PRODUCTS
from fusile._pytorch import decompositions_of, has_higher_order_operator
from fusile._strides import EXACT_STRIDES, STRIDE_CORRECTIONS

aten = torch.ops.aten

# PyTorch's own decompositions, where they keep eager's values, strides and errors, and need only generated operators.
LONG_TAIL = [
    aten._chunk_cat.default,
    aten._unsafe_masked_index.default,
    aten._unsafe_masked_index_put_accumulate.default,
    aten.block_diag.default,
    aten.diag_embed.default,
    aten.dist.default,
    aten.im2col.default,
    aten.linalg_cross.default,
    aten.norm.ScalarOpt_dim,
    aten.renorm.default,
    aten.rot90.default,
    aten.soft_margin_loss.default,
    aten.soft_margin_loss_backward.default,
    aten.special_entr.default,
    aten.trace.default,
    aten.unfold_backward.default,
]


def decompositions_for(module: fx.GraphModule, eager_random: bool) -> dict[Any, Callable[..., object]]:
    """For tracing one of Dynamo's graphs."""
    return {
        **STRIDE_CORRECTIONS,
        # Tracing wants equal strides from both branches of a `cond` and from each turn of a loop, as eager does not.
        **({} if has_higher_order_operator(module) else EXACT_STRIDES),
        **decompositions_of(LONG_TAIL),
        **ALIGNED_PRODUCTS,
        **({} if eager_random else _random.DECOMPOSITIONS),
    }
