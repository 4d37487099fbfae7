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

    own: dict[Any, Any] = dict(
        zip(operators("dot isin.Tensor_Tensor topk convolution"), (_dot, _is_in, _top, convolution), strict=True)
    )
    return {**usual, **decompositions_of(operators(_BY_PYTORCH)), **own}
