"""The operators that are traced as others. Each costs Python time per node, so common ones are lowered in C++."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusile._frontend import attention_dropout, random
from fusile._frontend.strides import EXACT_STRIDES, STRIDE_CORRECTIONS
from fusile._options import Options
from fusile._pytorch.calls import operators
from fusile._pytorch.flex import FLEX_DECOMPOSITIONS
from fusile._pytorch.sizes import has_data_dependent_size, is_known
from fusile._pytorch.tracing import decompositions_of, has_higher_order_operator

aten = torch.ops.aten

# PyTorch's own decompositions, where they keep eager's values, strides and errors, and need only generated operators.
LONG_TAIL = operators(
    "_chunk_cat _unsafe_masked_index _unsafe_masked_index_put_accumulate block_diag diag_embed dist im2col "
    "linalg_cross norm.ScalarOpt_dim renorm rot90 soft_margin_loss soft_margin_loss_backward special_entr trace "
    "unfold_backward"
)


def _with_wide_statistics(op: Any) -> Callable[..., object]:
    """With float32 parameters the CPU keeps a 16-bit norm's statistics in float32, but tracing would round them."""

    def decomposition(x: torch.Tensor, *arguments: object) -> object:
        is_mixed = any(isinstance(each, torch.Tensor) and each.dtype == torch.float32 for each in arguments)
        if not (x.is_cpu and x.dtype in (torch.bfloat16, torch.float16) and is_mixed):
            return STRIDE_CORRECTIONS[op](x, *arguments) if op in STRIDE_CORRECTIONS else NotImplemented
        result, *statistics = op(x.float(), *arguments)
        return result.to(x.dtype), *statistics

    return decomposition


def _checked_squeeze(x: torch.Tensor, dims: int | Sequence[int] | None = None) -> object:
    """Tracing keeps a dimension whose size depends on data. The check must stay even if only the shape is used."""
    chosen = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    for size in (x.size(dim) for dim in chosen if x.dim()):
        if has_data_dependent_size(x) and not is_known(size != 1) and not is_known(size == 1):
            aten._assert_scalar(size != 1, "a size that depends on data is 1, but squeeze was traced as keeping it")
    return NotImplemented


def _embedding_renorm(table: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float) -> torch.Tensor:
    """ATen's functional form copies the whole table."""
    rows = table[indices]
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True).double()
    scales = torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return table.index_put((indices,), (rows * scales).to(table.dtype))


def _unique(x: torch.Tensor, is_sorted: bool = True, return_inverse: bool = False) -> object:
    """PyTorch 2.11 finds this overload's size by running it on zeros. The gradient of `index_fill` calls it."""
    return aten._unique2(x, is_sorted, return_inverse)[:2]


def decompositions_for(module: fx.GraphModule, options: Options) -> dict[Any, Callable[..., object]]:
    """For tracing one of Dynamo's graphs."""
    return {
        **STRIDE_CORRECTIONS,
        # Tracing wants equal strides from both branches of a `cond` and from each turn of a loop, as eager does not.
        **({} if has_higher_order_operator(module) else EXACT_STRIDES),
        **{op: _with_wide_statistics(op) for op in (aten.native_layer_norm.default, aten.native_group_norm.default)},
        **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _checked_squeeze),
        # Only the overload with a message counts as having an effect.
        aten._assert_async.default: lambda x: aten._assert_async.msg(x, "Expected a nonzero value, but got zero"),
        aten._unique.default: _unique,
        aten.embedding_renorm.default: _embedding_renorm,
        **decompositions_of(LONG_TAIL),
        **FLEX_DECOMPOSITIONS,
        **({} if options.eager_random else random.DECOMPOSITIONS | attention_dropout.decompositions(options.matmul)),
    }
