"""The strides that eager gives an elementwise result, those of dimensions of size 1 included.

Tracing often makes those up. They address nothing, but they can decide the order of a later result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusile._fusile import strides_of_copy, strides_of_loop
from fusile._pytorch.sizes import is_static
from fusile._pytorch.tracing import POINTWISE, positional_names

aten = torch.ops.aten

_Layout = tuple[Sequence[int], Sequence[int]]


def _layout_of(tensor: torch.Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.stride()


def _looped(result: torch.Tensor, arguments: dict[str, Any]) -> list[int]:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    numbers = [arguments[name] for name in ("self", "other") if name in arguments and name not in tensors]
    common = result.dtype
    if common == torch.bool and len(compared := [*tensors.values(), *numbers]) <= 2:
        common = torch.result_type(compared[0], compared[-1])

    def operand(name: str, tensor: torch.Tensor) -> _Layout:
        # The CPU's loops convert nothing, so an operand of another type is copied first. `where` always does that.
        is_copied = tensor.dtype != common and name != "condition" and (result.is_cpu or "condition" in tensors)
        return (tuple(tensor.shape), strides_of_copy(_layout_of(tensor))) if is_copied else _layout_of(tensor)

    return strides_of_loop(tuple(result.shape), [*map(operand, tensors, tensors.values()), *[((), ())] * len(numbers)])


def _copied(_: torch.Tensor, arguments: dict[str, Any]) -> list[int]:
    return strides_of_copy(_layout_of(arguments["self"]))


def _contiguous(result: torch.Tensor, _: dict[str, Any]) -> list[int]:
    return strides_of_loop(tuple(result.shape), [])


# Tracing has these right, or eager makes them of several loops.
_LEFT_AS_TRACED = (aten.clone, aten.frexp, aten.isinf, aten.ldexp, aten.mvlgamma, aten.native_dropout_backward)
# Elementwise in eager, though PyTorch does not tag them so.
_UNTAGGED = [aten.floor_divide.default, aten.floor_divide.Scalar, aten.hardswish.default]

_RULES: dict[Any, Callable[[torch.Tensor, dict[str, Any]], list[int]]] = {
    **{op: _looped for op in POINTWISE + _UNTAGGED if op.overloadpacket not in _LEFT_AS_TRACED},
    **{op.default: _copied for op in (aten.deg2rad, aten.flip, aten.hardtanh, aten.nan_to_num, aten.rad2deg)},
    aten.masked_fill.Scalar: _contiguous,
    aten.masked_fill.Tensor: _contiguous,
    aten.pow.Scalar: _contiguous,
    aten.threshold_backward.default: lambda result, arguments: _looped(result, dict(reversed(arguments.items()))),
}

ELEMENTWISE = list(_RULES)


def may_be_mistraced(arguments: Sequence[object]) -> bool:
    """Symbolic layouts are left as traced, since comparing their strides would add guards."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    sizes = [size for tensor in tensors for size in tensor.shape]
    if not all(type(size) is int for size in sizes) or 1 not in sizes or 0 in sizes or not all(map(is_static, tensors)):
        return False
    return any(list(tensor.stride()) != _contiguous(tensor, {}) for tensor in tensors)


def eager_strides(op: Any, arguments: Sequence[object], result: torch.Tensor) -> Sequence[int]:
    return tuple(_RULES[op](result, dict(zip(positional_names(op), arguments, strict=False))))
