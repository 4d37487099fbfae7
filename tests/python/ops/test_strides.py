"""Operators whose traced strides are not eager's."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import random
from eager import assert_like_eager, compile_whole

BINARY = [
    *(torch.copysign, torch.floor_divide, torch.heaviside, torch.ldexp, torch.logaddexp, torch.logaddexp2),
    *(torch.logical_and, torch.logical_or, torch.logical_xor, torch.polar, torch.xlogy, torch.special.xlog1py),
    lambda x, y: torch.div(x, y, rounding_mode="floor"),
    lambda x, y: torch.ops.aten.threshold_backward(x, y, 0),
]


def reversed_layout(*shape, device):
    return random(*reversed(shape), device=device).permute(*reversed(range(len(shape))))


@pytest.mark.parametrize("other", [(10, 5), (1, 10, 5), ()], ids=str)
def test_elementwise_operators_that_broadcast_permuted_operands(device, other):
    y = reversed_layout(*other, device=device) if other else random(device=device)
    assert_like_eager(lambda x, y: [op(x, y) for op in BINARY], reversed_layout(10, 1, 5, device=device), y)


def test_upsampling_keeps_few_channels_last(device):
    x = random(2, 3, 5, 6, device=device).contiguous(memory_format=torch.channels_last)
    assert_like_eager(lambda x: [F.interpolate(x, 8, mode=mode) for mode in ("nearest", "bilinear", "bicubic")], x)


def test_unpooling_of_channels_last(device):
    x = random(2, 3, 4, 6, device=device).contiguous(memory_format=torch.channels_last)
    assert_like_eager(lambda *pooled: F.max_unpool2d(*pooled, 2), *F.max_pool2d(x, 2, return_indices=True))


def test_corrections_accept_sizes_that_depend_on_data():
    def function(x):
        found = x.nonzero()
        return torch.logical_and(found > 0, found < 3), found[:, 0] // 2, found // 2

    assert_like_eager(function, random(5, 4, device="cpu") > 0)


def test_operators_that_choose_their_own_layout():
    def function(x, volume, classes):
        return (
            F.batch_norm(x, None, None, training=True),
            F.batch_norm(x, x[0, :, 0], x[1, :, 0].exp()),
            torch.normal(x, x.abs()),
            F.pad(volume, (1,) * 6, "reflect"),
            F.pad(volume, (1,) * 6, "replicate"),
            F.pad(volume[:, :, 0], (1,) * 6, "reflect"),
            F.nll_loss(volume[:, :, 0], classes, reduction="none"),
            x[0].unique(dim=1),
        )

    volume = random(2, 3, 4, 4, 4, device="cpu").contiguous(memory_format=torch.channels_last_3d)
    classes = (reversed_layout(2, 4, 4, device="cpu") > 0).long()
    assert_like_eager(function, reversed_layout(3, 2, 4, device="cpu"), volume, classes)


@pytest.mark.parametrize("dims", [(), (2,), (1,), (2, 3)])
def test_roll_of_channels_last(dims, device):
    def function(x):
        return x.roll([1] * max(len(dims), 1), dims)

    x = torch.randn(2, 4, 5, 6, device=device).contiguous(memory_format=torch.channels_last)
    assert torch.compile(function, backend="fusile")(x).stride() == function(x).stride()


def test_a_result_after_filling_slices_of_a_permuted_input_with_gaps(device):
    def function(x, at):
        x[:, at] = 3
        return x + 1

    x = torch.randn(8, 3, 9, device=device)[..., :7].transpose(0, 1)
    assert_like_eager(function, x, torch.tensor([1, 5], device=device))


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexing_by_a_scalar_or_beside_a_dimension_of_size_one(device, dynamic):
    def function(x, y, at):
        tied = x.permute(1, 2, 0)
        return tied[:, at], torch.ops.aten.index(y, [at[0]])

    def arguments(size):
        at = torch.arange(size + 4, device=device) % 2
        return random(size, 1, 2, device=device), reversed_layout(4, size, 3, device=device), at

    compiled = compile_whole(function, dynamic=dynamic)
    assert_like_eager(function, *arguments(16), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
        assert_like_eager(function, *arguments(5), compiled=compiled)


def test_indexing_a_batch_of_one_by_positions_that_depend_on_data():
    def function(x):
        found = (x[0, 0] > 0).nonzero()
        return x[:, :, found[:, 0]], x[:, :, found]

    assert_like_eager(function, reversed_layout(1, 4, 9, device="cpu"))


@pytest.mark.parametrize("copy", [torch.clone, torch.nan_to_num, torch.flipud])
def test_a_copy_keeps_the_stride_of_a_dimension_of_size_one(device, copy):
    def function(x):
        repeated = copy(x).unfold(1, 2, 3).unsqueeze(1).expand(-1, 3, -1, -1)
        return repeated * repeated

    assert_like_eager(function, reversed_layout(1, 5, device=device))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_matrix_of_indices_beside_a_permuted_dimension_of_size_one(device, rows, dynamic):
    def function(x, indices):
        return x[:, indices]

    x, indices = torch.randn(5, 6, 1, device=device).permute(2, 1, 0), torch.randint(3, (rows, 7), device=device)
    assert_like_eager(function, x, indices, compiled=compile_whole(function, dynamic=dynamic))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scalar_index_after_others_is_broadcast(device, dynamic):
    def function(x, rows, column):
        picked = torch.ops.aten.index(x, [rows, column]), torch.ops.aten.index(x, [rows[:, None], None, column])
        return [tensor.flip(0) for tensor in picked]

    x, rows, column = random(4, 5, 6, device=device), torch.arange(3, device=device), torch.tensor(1, device=device)
    assert_like_eager(function, x, rows, column, compiled=compile_whole(function, dynamic=dynamic))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_indices_are_widened_after_they_are_broadcast(device, dtype):
    rows = torch.arange(6, device=device, dtype=dtype) % 4
    columns = (torch.arange(42, device=device) % 3).view(6, 7).t()
    assert_like_eager(lambda x, i, j: x[i, j], random(4, 4, device=device), rows, columns)


def test_an_order_that_depends_on_a_symbolic_size(device):
    def function(x, at):
        return x[at.unfold(0, 4, 1)]

    compiled = compile_whole(function, dynamic=True)
    for length in [20, 6]:
        at = torch.arange(length, device=device) % 9
        assert_like_eager(function, random(9, device=device), at, compiled=compiled)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_beside_a_permuted_index(device, dynamic):
    def function(x, mask, at):
        return x[mask[0], :, at], x[:, mask[0], at], x[mask, at], x[at, mask[:, 0]]

    mask = torch.arange(16, device=device).view(4, 4) % 3 == 0
    at = (torch.arange(6, device=device) % 4).view(1, 2, 3).permute(2, 1, 0)
    x = reversed_layout(4, 4, 5, device=device)
    assert_like_eager(function, x, mask, at, compiled=compile_whole(function, dynamic=dynamic))


def test_the_angle_of_permuted_complex_numbers(device):
    x = torch.randn(3, 2, 4, dtype=torch.complex64, device=device).permute(2, 1, 0)
    assert_like_eager(lambda x: (x.angle(), x.abs(), x[:, :1].angle(), x[:, :1].abs()), x)
