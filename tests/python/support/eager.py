"""Holds a compiled function to eager PyTorch, in all that a caller can see."""

import torch
from torch.utils import _pytree as pytree


def compile_whole(fn, **compile_kwargs):
    return torch.compile(fn, backend="fusile", fullgraph=True, **compile_kwargs)


def assert_like_eager(fn, *args, compiled=None):
    """Compares values, strides, aliasing and the inputs after the call. Each side gets its own copy of `args`."""
    actual, actual_aliases = _observe(compiled or compile_whole(fn), args)
    expected, expected_aliases = _observe(fn, args)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert [_strides(value) for value in actual] == [_strides(value) for value in expected]
    assert actual_aliases == expected_aliases


def _observe(fn, args):
    copies = [_copy(argument) for argument in args]
    torch.manual_seed(1)
    values = [*pytree.tree_leaves(fn(*copies)), *copies]
    tensors = [value for value in values if _is_strided(value)]
    return values, [[torch._C._is_alias_of(left, right) for left in tensors] for right in tensors]


def _is_strided(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _copy(value):
    """Keeps the offset, the gaps and any lazy negation or conjugation."""
    if not _is_strided(value):
        return value
    copy = value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())
    copy = copy.conj() if value.is_conj() else copy
    return torch._neg_view(copy) if value.is_neg() else copy


def _strides(value):
    if not _is_strided(value) or value.numel() == 0:
        return None
    return [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
