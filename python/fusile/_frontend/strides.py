"""The operators whose traced strides are not those of their real kernels.

Most are traced together with a copy that gives the result the layout that it has in eager. So the operators after them
are traced with eager's strides too. The copy fuses away. Where eager's layout depends on the value of a symbolic size,
looking at it adds a guard, as tracing does for an elementwise operator.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusile._frontend.elementwise_strides import ELEMENTWISE, eager_strides, may_be_mistraced
from fusile._pytorch.calls import operators
from fusile._pytorch.sizes import is_known
from fusile._pytorch.tensors import elementwise_order, suggest_memory_format
from fusile._pytorch.whole_operators import UPSAMPLING

aten = torch.ops.aten


# The dimensions from the largest stride to the smallest, or a name for that.
_Layout = Sequence[int] | torch.memory_format


def _like_input_on_cpu(tensor: torch.Tensor, *_: object) -> _Layout | None:
    return suggest_memory_format(tensor) if tensor.is_cpu else None


def _like_product(left: Any, right: Any, *_: object) -> _Layout | None:
    """Eager lays out all elementwise results by one rule, which tracing follows for a product."""
    orders = [elementwise_order(operand) for operand in (left, right) if isinstance(operand, torch.Tensor)]
    return None if all(order == sorted(order) for order in orders) else elementwise_order(left * right)


def _dim_first(tensor: torch.Tensor, dim: int, *_: object) -> _Layout:
    order = list(range(tensor.dim()))
    return [order.pop(dim), *order]


# For some operators: from their positional arguments to the layout of the first result, or None if tracing has it.
_EAGER_LAYOUTS: dict[Any, list[Any]] = {
    lambda x, *_: suggest_memory_format(x): [packet.default for packet in UPSAMPLING],
    _like_input_on_cpu: operators(
        "_batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit.no_stats "
        "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training channel_shuffle native_batch_norm "
        "max_unpool2d native_group_norm reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d"
    ),
    lambda x: torch.contiguous_format if x.is_cpu else None: [aten.log_sigmoid_forward.default],
    lambda _, x, *__: _like_input_on_cpu(x): operators(
        "batch_norm_backward native_batch_norm_backward reflection_pad2d_backward reflection_pad3d_backward "
        "replication_pad2d_backward replication_pad3d_backward"
    ),
    lambda *_: torch.contiguous_format: operators(
        "_log_softmax_backward_data _softmax_backward_data glu_backward huber_loss_backward mse_loss_backward "
        "smooth_l1_loss_backward nll_loss2d_forward normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor "
        "pow.Scalar"
    ),
    _like_product: operators(
        "copysign.Tensor div.Tensor_mode floor_divide heaviside logaddexp logaddexp2 logical_and logical_or "
        "logical_xor logit_backward native_dropout_backward polar sigmoid_backward special_xlog1py tanh_backward "
        "xlogy.Tensor"
    ),
    lambda gradient, x, _: _like_product(x, gradient): [aten.threshold_backward.default],
    lambda x, power: _like_product(x, power.contiguous()) if power.is_floating_point() else None: [aten.ldexp.Tensor],
    lambda x, _, dims=(): _like_input_on_cpu(x) if dims else None: [aten.roll.default],
    lambda x, *_: _like_product(x, 1): [aten.index_fill.int_Scalar, aten.index_fill.int_Tensor],
    lambda x: torch.contiguous_format if x.is_complex() else None: [aten.angle.default],
    _dim_first: [aten.unique_dim.default],
}
_SCATTERS = (aten.diagonal_scatter.default, aten.select_scatter.default, aten.slice_scatter.default)

_correcting = contextvars.ContextVar("correcting", default=False)


def _trace_uncorrected(op: Any, *arguments: object, **keywords: object) -> Any:
    token = _correcting.set(True)
    try:
        return op(*arguments, **keywords)
    finally:
        _correcting.reset(token)


def _laid_out(tensor: torch.Tensor | None, layout: _Layout) -> torch.Tensor | None:
    if tensor is None:  # a gradient that was not asked for
        return None
    if isinstance(layout, torch.memory_format):
        return tensor.contiguous(memory_format=layout)
    return tensor.permute(list(layout)).contiguous().permute([layout.index(dim) for dim in range(tensor.dim())])


def _corrected(op: Any, layout_of: Callable[..., _Layout | None]) -> Callable[..., object]:
    def decomposition(*arguments: object, **keywords: object) -> object:
        if _correcting.get() or (layout := layout_of(*arguments)) is None:
            return NotImplemented  # the tracer then records the operator itself
        result = _trace_uncorrected(op, *arguments, **keywords)
        return (_laid_out(result[0], layout), *result[1:]) if isinstance(result, tuple) else _laid_out(result, layout)

    return decomposition


def _without_repeats(op: Any) -> Callable[..., object]:
    """A scatter into an expanded tensor makes a dense one, but may be traced as keeping the stride of zero."""

    def decomposition(base: torch.Tensor, *arguments: object) -> object:
        repeats = any(isinstance(stride, int) and stride == 0 for stride in base.stride())
        return _trace_uncorrected(op, base.clone(), *arguments) if repeats and not _correcting.get() else NotImplemented

    return decomposition


def _exactly(op: Any, otherwise: Callable[..., object] | None) -> Callable[..., object]:
    def decomposition(*arguments: object, **keywords: object) -> object:
        if _correcting.get() or not may_be_mistraced(arguments):
            return otherwise(*arguments, **keywords) if otherwise else NotImplemented
        result = _trace_uncorrected(op, *arguments, **keywords)
        strides = eager_strides(op, arguments, result)
        if result.stride() == strides:
            return result
        return aten.copy(result.new_empty_strided(result.shape, strides), result)

    return decomposition


def _long_dims(tensor: torch.Tensor) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if not is_known(size == 1)]


def _index_operands(source: torch.Tensor, indices: dict[int, torch.Tensor]) -> list[torch.Tensor]:
    """The source and the indices as eager's loop sees them: with the result's sizes, and strides of zero."""
    rest = [dim for dim in range(source.dim()) if dim not in indices]
    are_adjacent = max(indices) - min(indices) < len(indices)
    split = min(indices) if are_adjacent else 0
    tensors = [tensor.long() for tensor in aten.broadcast_tensors(list(indices.values()))]
    if not source.is_cpu and len({str(tensor.stride()) for tensor in tensors}) > 1:
        tensors = [tensor.contiguous() for tensor in tensors]

    def spliced(kept: list[int], indexed: Sequence[int]) -> list[int]:
        return [*kept[:split], *indexed, *kept[split:]]

    sizes = spliced([source.size(dim) for dim in rest], tensors[0].shape)
    strides = spliced([source.stride(dim) for dim in rest], [0] * tensors[0].dim())
    if set(rest) <= set(_long_dims(source)):
        spread = [tensor.as_strided(sizes, spliced([0] * len(rest), tensor.stride())) for tensor in tensors]
    else:  # a dimension of size 1 keeps the stride that eager's reshaping makes up, which may take a guard
        spread = [tensor.reshape(spliced([1] * len(rest), tensor.shape)).expand(sizes) for tensor in tensors]
    return [source.new_empty_strided(sizes, strides), *spread]


def _is_mask(index: torch.Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _with_vectors_for_masks(indices: Sequence[torch.Tensor | None]) -> dict[int, torch.Tensor]:
    """Eager turns a mask into one vector of positions for each of its dimensions. These only stand in for them."""
    lengths = [index.size(-1) for index in indices if index is not None and index.dim() and not _is_mask(index)]
    length = next((length for length in lengths if not is_known(length == 1)), 2)
    by_dim: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            by_dim += [index.new_empty(length, dtype=torch.int64)] * index.dim()
        else:
            by_dim.append(index)
    return {dim: index for dim, index in enumerate(by_dim) if index is not None}


def _index(source: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> object:
    """Eager orders the result's dimensions by the strides of the indices too, and tracing only by the source's."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    # Vectors have no order to add, but a dimension of size 1 lets them break a tie.
    has_only_vectors = all(index.dim() == 1 for index in given.values())
    if _correcting.get() or (has_only_vectors and len(_long_dims(source)) == source.dim()):
        return NotImplemented
    last = max(given)
    if given[last].dim() == 0 and not _is_mask(given[last]) and any(index.dim() > 0 for index in given.values()):
        # Tracing takes the result's shape from the last index, and does not broadcast a scalar on the CPU.
        indices = [*indices[:last], given[last].unsqueeze(0)]
    result = _trace_uncorrected(aten.index.Tensor, source, indices)
    if any(map(_is_mask, given.values())):
        if all(_is_mask(index) or index.dim() < 2 for index in given.values()):
            return result
        given = _with_vectors_for_masks(indices)
    order, long = elementwise_order(*_index_operands(source, given)), _long_dims(result)
    agrees = sorted(long, key=order.index) == sorted(long, key=elementwise_order(result).index)
    return result if agrees else _laid_out(result, order)


STRIDE_CORRECTIONS: dict[Any, Callable[..., object]] = {
    aten.index.Tensor: _index,
    **{op: _corrected(op, layout_of) for layout_of, ops in _EAGER_LAYOUTS.items() for op in ops},
    **{op: _without_repeats(op) for op in _SCATTERS},
}
# These take the place of some of the above.
EXACT_STRIDES = {op: _exactly(op, STRIDE_CORRECTIONS.get(op)) for op in ELEMENTWISE}
