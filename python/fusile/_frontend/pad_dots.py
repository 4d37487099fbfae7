"""Pads or cuts large 16-bit matrix products on a GPU, so that each row is a multiple of 16 bytes long.

cuBLAS is three to seven times slower otherwise, as for a vocabulary of 50,257 words. Aligned strides alone do not help.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F

from fusile._pytorch import example_of, is_known

aten = torch.ops.aten

_ALIGNED_ELEMENTS = 8
# The multiply-adds whose speeding up pays for one more launch, and for copying one element. Odd rows are the slowest.
_WORK_PER_LAUNCH = 10**9
_WORK_PER_ELEMENT = 200
_WORK_PER_ELEMENT_IF_ODD = 50
# A smaller result would leave multiprocessors idle for much of its product's time.
_MIN_PHASE_ELEMENTS = 1 << 24


def _is_transposed(matrix: torch.Tensor) -> bool:
    return is_known(matrix.stride(0) == 1) and not is_known(matrix.stride(1) == 1)


def _example(size: int) -> int:
    return cast(int, example_of(size))


def _shortfall(size: int | torch.SymInt) -> int:
    return -size % _ALIGNED_ELEMENTS if isinstance(size, int) else 0


def _padded(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if not (rows or columns):
        return matrix
    return F.pad(matrix.T, (0, rows, 0, columns)).T if _is_transposed(matrix) else F.pad(matrix, (0, columns, 0, rows))


def _padded_addend(addend: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """A dimension that is broadcast stays as it is."""
    pads: list[int] = []
    for size, more in zip(addend.shape[::-1], (columns, rows), strict=False):
        pads += [0, 0 if is_known(size == 1) else more]
    return F.pad(addend, pads) if any(pads) else addend


def _padding_that_pays(left: torch.Tensor, right: torch.Tensor) -> tuple[int, int, int] | None:
    """What to add to the result's rows, to the depth, and to its columns. Only sizes that run along memory need any."""
    if not left.is_cuda or left.dtype not in (torch.float16, torch.bfloat16):
        return None
    rows = _shortfall(left.size(0)) if _is_transposed(left) else 0
    depth = _shortfall(left.size(1)) if not _is_transposed(left) or _is_transposed(right) else 0
    columns = _shortfall(right.size(1))
    if not (rows or depth or columns):
        return None

    m, k, n = map(_example, (*left.shape, right.size(1)))
    copied = [
        count for count, pads in [(m * k, rows + depth), (k * n, depth + columns), (m * n, rows + columns)] if pads
    ]
    per_element = _WORK_PER_ELEMENT_IF_ODD if (rows | depth | columns) % 2 else _WORK_PER_ELEMENT
    pays = m * k * n >= sum(_WORK_PER_LAUNCH + per_element * count for count in copied)
    return (rows, depth, columns) if pays else None


def _by_phase(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    """A large product with a linear layer's weights, written straight into rows of odd length, so with no copy.

    Every `period`-th row starts alike, and so the aligned parts of those rows are one aligned product.
    """
    height, width = left.size(0), right.size(1)
    period = 8 if width % 2 else 4  # with fewer, the pieces would be too few to be made in place
    fills_the_gpu = _example(height) * width >= period * _MIN_PHASE_ELEMENTS and width >= 4 * _ALIGNED_ELEMENTS
    is_linear_layer = _is_transposed(right) and not _is_transposed(left)
    if not (fills_the_gpu and is_linear_layer and is_known(height % period == 0)):
        return None
    ends = torch.mm(left, torch.cat([right.T[:_ALIGNED_ELEMENTS], right.T[-_ALIGNED_ELEMENTS:]]).T)
    pieces = []
    for phase in range(period):
        head = _shortfall(phase * width)
        tail = (width - head) % _ALIGNED_ELEMENTS
        middle = torch.mm(left[phase::period], right[:, head : width - tail])
        pieces += [ends[phase::period, :head], middle, ends[phase::period, 2 * _ALIGNED_ELEMENTS - tail :]]
    return torch.cat(pieces, 1).view(height, width)


def _product(addend: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor, **scales: Any) -> object:
    if (padding := _padding_that_pays(left, right)) is None:
        return NotImplemented  # the tracer then records the operator itself
    rows, depth, columns = padding
    if addend is None and not (rows or depth) and (product := _by_phase(left, right)) is not None:
        return product
    factors = _padded(left, rows, depth), _padded(right, depth, columns)
    if addend is None:
        product = torch.mm(*factors)
    else:
        product = torch.addmm(_padded_addend(addend, rows, columns), *factors, **scales)
    return product[: left.size(0), : right.size(1)].clone(memory_format=torch.contiguous_format)


ALIGNED_PRODUCTS: dict[Any, Callable[..., object]] = {
    aten.mm.default: lambda left, right: _product(None, left, right),
    aten.addmm.default: _product,
}
