"""The operators whose traced strides are not those of their real kernels.

Each is traced together with a copy that gives its result the layout that it has in eager. So the operators after it are
traced with eager's strides too. The copy fuses away.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import torch

from fusile._pytorch import suggest_memory_format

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


STRIDE_CORRECTIONS = {
    **{op: _corrected(op, layout_of) for op, layout_of in _EAGER_LAYOUTS.items()},
    **{op: _without_repeats(op) for op in _SCATTERS},
}
