"""The operators whose traced strides are not those of their real kernels.

Each is traced together with a copy that gives its result the layout that it has in eager. So the operators after it are
traced with eager's strides too. The copy fuses away.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusile._pytorch import elementwise_order, suggest_memory_format

aten = torch.ops.aten


def _like_input_on_cpu(tensor: torch.Tensor, *_: object) -> torch.memory_format | None:
    return suggest_memory_format(tensor) if tensor.is_cpu else None


def _contiguous_on_cpu(tensor: torch.Tensor) -> torch.memory_format | None:
    return torch.contiguous_format if tensor.is_cpu else None


def _contiguous(*_: object) -> torch.memory_format:
    return torch.contiguous_format


# From an operator's arguments to the layout of its first result, or None if tracing has that right.
_EAGER_LAYOUTS: dict[Any, Callable[..., torch.memory_format | None]] = {
    aten.native_group_norm.default: _like_input_on_cpu,
    aten.channel_shuffle.default: _like_input_on_cpu,
    aten.log_sigmoid_forward.default: _contiguous_on_cpu,
    aten.pow.Scalar: _contiguous,
}
_SCATTERS = (aten.diagonal_scatter.default, aten.select_scatter.default, aten.slice_scatter.default)

_correcting = contextvars.ContextVar("correcting", default=False)


def _trace_uncorrected(op: Any, *arguments: object) -> Any:
    token = _correcting.set(True)
    try:
        return op(*arguments)
    finally:
        _correcting.reset(token)


def _corrected(op: Any, layout_of: Callable[..., torch.memory_format | None]) -> Callable[..., object]:
    def decomposition(*arguments: object) -> object:
        layout = layout_of(*arguments)
        if layout is None or _correcting.get():
            return NotImplemented  # the tracer then records the operator itself
        result = _trace_uncorrected(op, *arguments)
        if isinstance(result, tuple):
            return result[0].contiguous(memory_format=layout), *result[1:]
        return result.contiguous(memory_format=layout)

    return decomposition


def _without_repeats(op: Any) -> Callable[..., object]:
    """A scatter into an expanded tensor makes a dense one, but may be traced as keeping the stride of zero."""

    def decomposition(base: torch.Tensor, *arguments: object) -> object:
        repeats = any(isinstance(stride, int) and stride == 0 for stride in base.stride())
        return _trace_uncorrected(op, base.clone(), *arguments) if repeats and not _correcting.get() else NotImplemented

    return decomposition


def _index_operands(source: torch.Tensor, indices: dict[int, torch.Tensor]) -> list[torch.Tensor]:
    """The source and the indices as eager's loop sees them: with the result's sizes, and strides of zero."""
    rest = [dim for dim in range(source.dim()) if dim not in indices]
    are_adjacent = max(indices) - min(indices) < len(indices)
    split = min(indices) if are_adjacent else 0
    tensors = torch.broadcast_tensors(*indices.values())
    if not source.is_cpu and len({str(tensor.stride()) for tensor in tensors}) > 1:
        tensors = [tensor.contiguous() for tensor in tensors]

    def spliced(kept: list[int], indexed: Sequence[int]) -> list[int]:
        return [*kept[:split], *indexed, *kept[split:]]

    sizes = spliced([source.size(dim) for dim in rest], tensors[0].shape)
    strides = [spliced([source.stride(dim) for dim in rest], [0] * tensors[0].dim())]
    strides += [spliced([0] * len(rest), tensor.stride()) for tensor in tensors]
    return [source.new_empty_strided(sizes, stride) for stride in strides]


def _index(source: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> object:
    """Eager orders the result's dimensions by the strides of the indices too, and tracing only by the source's."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in given.values())
    if _correcting.get() or has_mask or all(index.dim() < 2 for index in given.values()):
        return NotImplemented
    operands = _index_operands(source, given)
    order = elementwise_order(*operands)
    if order == elementwise_order(operands[0]):
        return NotImplemented
    result = _trace_uncorrected(aten.index.Tensor, source, indices)
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


STRIDE_CORRECTIONS = {
    aten.index.Tensor: _index,
    **{op: _corrected(op, layout_of) for op, layout_of in _EAGER_LAYOUTS.items()},
    **{op: _without_repeats(op) for op in _SCATTERS},
}
