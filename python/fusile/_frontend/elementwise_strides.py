"""The strides that eager gives an elementwise result, those of dimensions of size 1 included.

Tracing often makes those up. They address nothing, but they can decide the order of a later result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusile._pytorch import POINTWISE, is_static, positional_names

aten = torch.ops.aten


class _Layout(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Layout":
        return _Layout(tuple(tensor.shape), tensor.stride())

    @staticmethod
    def packed(sizes: Sequence[int], order: Sequence[int]) -> "_Layout":
        """Here an order starts at the innermost dimension."""
        strides, step = [0] * len(sizes), 1
        for dim in order:
            strides[dim], step = step, step * sizes[dim]
        return _Layout(sizes, tuple(strides))

    def is_packed(self, order: Sequence[int]) -> bool:
        pairs = zip(self.sizes, self.strides, self.packed(self.sizes, order).strides, strict=True)
        return all(size == 1 or stride == packed for size, stride, packed in pairs)

    def is_dense(self) -> bool:
        return self.is_packed(sorted(range(len(self.sizes)), key=self.strides.__getitem__))

    def strides_across(self, sizes: Sequence[int]) -> list[int]:
        added = len(sizes) - len(self.sizes)
        return [0] * added + [stride * (own == size) for own, stride, size in zip(*self, sizes[added:], strict=True)]


def _row_major(rank: int) -> list[int]:
    return list(reversed(range(rank)))


def _sorted_by_strides(sizes: Sequence[int], operands: Sequence[_Layout]) -> _Layout:
    """The first operand that can tell two dimensions apart orders them.

    That is no total order, so the algorithm matters: an insertion sort that passes over undecided pairs.
    """
    all_strides = [operand.strides_across(sizes) for operand in operands]

    def compare(inner: int, outer: int) -> int:
        for strides in all_strides:
            if strides[inner] and strides[outer] and (strides[inner] != strides[outer] or sizes[inner] > sizes[outer]):
                return strides[inner] - strides[outer] or 1
        return 0

    order = _row_major(len(sizes))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return _Layout.packed(sizes, order)


def _of_copy(source: _Layout) -> _Layout:
    return source if source.is_dense() else _sorted_by_strides(source.sizes, [source])


def _of_loop(sizes: Sequence[int], operands: Sequence[_Layout]) -> _Layout:
    if all(operand.sizes == sizes for operand in operands):
        for order in [_row_major(len(sizes))] + [[1, 3, 2, 0]] * (len(sizes) == 4):
            if all(operand.is_packed(order) for operand in operands):
                return _Layout.packed(sizes, order)
        if len(set(operands)) == 1 and operands[0].is_dense():
            return operands[0]
    return _sorted_by_strides(sizes, operands)


def _looped(result: torch.Tensor, arguments: dict[str, Any]) -> _Layout:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    numbers = [arguments[name] for name in ("self", "other") if name in arguments and name not in tensors]
    common = result.dtype
    if common == torch.bool and len(compared := [*tensors.values(), *numbers]) <= 2:
        common = torch.result_type(compared[0], compared[-1])

    def operand(name: str, tensor: torch.Tensor) -> _Layout:
        # The CPU's loops convert nothing, so an operand of another type is copied first. `where` always does that.
        is_copied = tensor.dtype != common and name != "condition" and (result.is_cpu or "condition" in tensors)
        return _of_copy(_Layout.of(tensor)) if is_copied else _Layout.of(tensor)

    scalars = [_Layout((), ())] * len(numbers)
    return _of_loop(tuple(result.shape), [*map(operand, tensors, tensors.values()), *scalars])


def _copied(_: torch.Tensor, arguments: dict[str, Any]) -> _Layout:
    return _of_copy(_Layout.of(arguments["self"]))


def _contiguous(result: torch.Tensor, _: dict[str, Any]) -> _Layout:
    return _Layout.packed(result.shape, _row_major(result.dim()))


# Tracing has these right, or eager makes them of several loops.
_LEFT_AS_TRACED = (aten.clone, aten.frexp, aten.isinf, aten.ldexp, aten.mvlgamma, aten.native_dropout_backward)
# Elementwise in eager, though PyTorch does not tag them so.
_UNTAGGED = [aten.floor_divide.default, aten.floor_divide.Scalar, aten.hardswish.default]

_RULES: dict[Any, Callable[[torch.Tensor, dict[str, Any]], _Layout]] = {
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
    return any(_Layout.of(tensor).strides != _contiguous(tensor, {}).strides for tensor in tensors)


def eager_strides(op: Any, arguments: Sequence[object], result: torch.Tensor) -> Sequence[int]:
    return _RULES[op](result, dict(zip(positional_names(op), arguments, strict=False))).strides
