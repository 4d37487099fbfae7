"""The operators whose traced strides are not those of their real kernels.

Each is followed, while it is traced, by a copy into the layout that eager gives it. So the operators after it are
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

_correcting = contextvars.ContextVar("correcting", default=False)


def _corrected(op: Any, layout_of: Callable[..., torch.memory_format | None]) -> Callable[..., object]:
    def decomposition(*arguments: object) -> object:
        layout = layout_of(*arguments)
        if layout is None or _correcting.get():
            return NotImplemented  # the tracer then records the operator itself
        token = _correcting.set(True)
        try:
            result = op(*arguments)
        finally:
            _correcting.reset(token)
        if isinstance(result, tuple):
            return result[0].contiguous(memory_format=layout), *result[1:]
        return result.contiguous(memory_format=layout)

    return decomposition


STRIDE_CORRECTIONS = {op: _corrected(op, layout_of) for op, layout_of in _EAGER_LAYOUTS.items()}
