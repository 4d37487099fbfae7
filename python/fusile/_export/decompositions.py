"""Operators that `torch.compile` leaves to a faster library, but that an exported model must compute for itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fusile._pytorch.calls import operators
from fusile._pytorch.tracing import decompositions_of

aten = torch.ops.aten

_BY_PYTORCH = "_euclidean_dist addmv addr binary_cross_entropy bucketize.Tensor grid_sampler_2d mv"


def _dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.mm(left[None], right[:, None]).reshape(())


def _trilinear(*arguments: Any) -> object:
    """Of `nn.Bilinear`, whose first input and weight meet in a matrix product."""
    left, weight, right, *dims = arguments[:7]
    if dims != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    return (torch.tensordot(left, weight, ([1], [1])) * right[:, None]).sum(-1)


def _embedding_bag(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    _scales_gradient: bool = False,
    mode: int = 0,
    _is_sparse: bool = False,
    weights: torch.Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> object:
    """The other three results serve only its backward."""
    if mode == 2:  # Its maximum keeps a NaN only if that comes first.
        return NotImplemented
    count, bags = indices.size(0), offsets.size(0) - int(has_last_offset)
    starts = offsets.new_zeros(count + 1).index_add(0, offsets, torch.ones_like(offsets))
    # Padding, and what lies past the last offset, goes to a spare bag.
    bag = torch.where(indices == padding, bags, starts.cumsum(0)[:count] - 1)
    rows = F.embedding(indices, table).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if weights is None else rows * weights[:, None]
    result = rows.new_zeros(bags + 1, table.size(1))
    if mode == 0:
        result = result.index_add(0, bag, rows)
    else:
        result = result.scatter_reduce(0, bag[:, None].expand_as(rows), rows, "mean", include_self=False)
    return result[:bags].to(table.dtype), *(offsets.new_empty(0) for _ in range(3))


def _is_in(elements: torch.Tensor, tests: torch.Tensor, *, assume_unique: bool = False, invert: bool = False) -> object:
    found = (elements[..., None] == tests.flatten()).any(-1)
    return ~found if invert else found


def _top(x: torch.Tensor, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> object:
    """Only the sorted form of wide floats is generated."""
    if not x.is_floating_point() or (x.itemsize >= 4 and is_sorted):
        return NotImplemented
    values, indices = x.to(torch.promote_types(x.dtype, torch.float32)).topk(count, dim, largest)
    return values.to(x.dtype), indices


def _transposed_convolution(
    image: torch.Tensor,
    filters: torch.Tensor,
    bias: torch.Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> object:
    """A plain one, with mirrored filters, over the image with zeros between its pixels."""
    if not is_transposed:
        return NotImplemented
    rank = image.dim() - 2
    for dim in range(2, image.dim()):
        stride, pad, step, extra = (
            each[(dim - 2) % len(each)] for each in (strides, padding, dilation, output_padding)
        )
        reach, later = step * (filters.size(dim) - 1) - pad, [0, 0] * (image.dim() - dim - 1)
        spread = F.pad(image.unsqueeze(dim + 1), [*later, 0, stride - 1]).flatten(dim, dim + 1)
        image = F.pad(spread, [*later, reach, reach + extra - (stride - 1)])
    mirrored = torch.unflatten(filters.flip(list(range(2, 2 + rank))), 0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return aten.convolution(image, mirrored, bias, [1] * rank, [0] * rank, dilation, False, [0] * rank, groups)


def with_those_for_export(usual: dict[Any, Callable[..., object]]) -> dict[Any, Callable[..., object]]:
    def convolution(*arguments: Any) -> object:
        if (plain := _transposed_convolution(*arguments)) is not NotImplemented:
            return plain
        return usual[aten.convolution.default](*arguments) if aten.convolution.default in usual else NotImplemented

    own: dict[Any, Any] = {
        aten.dot.default: _dot,
        aten.vdot.default: lambda left, right: _dot(left.conj(), right),
        aten._trilinear.default: _trilinear,
        aten._embedding_bag.default: _embedding_bag,
        aten._embedding_bag_forward_only.default: _embedding_bag,
        aten.isin.Tensor_Tensor: _is_in,
        aten.topk.default: _top,
        aten.convolution.default: convolution,
    }
    return {**usual, **decompositions_of(operators(_BY_PYTORCH)), **own}
