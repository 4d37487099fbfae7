"""Pooling and upsampling."""

import pytest
import torch
import torch.nn.functional as F

import fusile
from against_eager import assert_close, assert_equal, check, check_against_float64, check_dynamic, random
from eager import assert_like_eager, compile_whole

# `x` has four dimensions. Windows of more than 32 elements are reductions.
MAXIMA = {
    "1d": lambda x: F.max_pool1d_with_indices(x[0], 3, 2, 1, ceil_mode=True),
    "2d": lambda x: F.max_pool2d_with_indices(x, 3, 2, 1),
    "dilated": lambda x: F.max_pool2d_with_indices(x, (3, 2), (2, 3), 1, 2, ceil_mode=True),
    "large": lambda x: F.max_pool2d_with_indices(x, 7, 3, 3, ceil_mode=True),
    "3d": lambda x: F.max_pool3d_with_indices(x, 2, padding=1),
    "adaptive": lambda x: F.adaptive_max_pool2d_with_indices(x, (7, 9)),
    "adaptive large": lambda x: F.adaptive_max_pool3d_with_indices(x, 2),
}
AVERAGES = {
    "1d": lambda x: F.avg_pool1d(x[0], 4, 3, 2, ceil_mode=True),
    "inside": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "large": lambda x: F.avg_pool2d(x, (6, 7), 4, 2, divisor_override=5),
    "3d": lambda x: F.avg_pool3d(x.float(), 2, 1, 1).to(x.dtype),
    "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (7, 40)), F.adaptive_avg_pool3d(x, (1, 2, 3))),
}


def resized(modes, **options):
    """The last dimension of `x` is resized in every mode, and so are as many before it as the mode has."""
    shaped = {1: lambda x: x[0], 2: lambda x: x, 3: lambda x: x[None]}
    return {
        f"{mode} {dims}d {options}": lambda x, mode=mode, dims=dims: F.interpolate(
            shaped[dims](x), mode=mode, **options
        )
        for mode, dims in modes
    }


NEAREST = [(mode, dims) for mode in ("nearest", "nearest-exact") for dims in (1, 2, 3)]
SMOOTH = [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_maxima_and_their_positions_with_ties_and_nan(device, dtype):
    x = random(2, 3, 14, 19, dtype=torch.int64, device=device).to(dtype)
    x[0, 1] = -torch.inf
    x[0, 2, 3:5, 4:6] = torch.nan
    check(MAXIMA, x, assertion=assert_equal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_averages(device, dtype):
    check_against_float64(AVERAGES, random(2, 3, 14, 19, dtype=dtype, device=device))


def test_padded_windows_over_many_channels_that_lie_innermost(device):
    x = random(2, 40, 9, 11, dtype=torch.int64, device=device).float().contiguous(memory_format=torch.channels_last)
    x[0, 1] = -torch.inf
    x[0, 2, :2, -2:] = torch.nan
    for name in ("2d", "dilated", "large"):
        # For a window of only -inf, eager's channels-last kernel on a GPU gives a position outside it.
        actual, expected = compile_whole(MAXIMA[name])(x), MAXIMA[name](x.contiguous())
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    check_against_float64({"same size": lambda x: F.avg_pool2d(x, 3, 1, 1)}, x[1:])


def test_windows_with_symbolic_sizes(device):
    # On a GPU, PyTorch's tracing of upsampling guards on whether there are at least four channels.
    calls = [(random(*shape, device=device),) for shape in [(2, 6, 14, 19), (4, 5, 22, 13)]]
    cases = {
        "max": MAXIMA["2d"],
        "averages": lambda x: (AVERAGES["inside"](x), F.adaptive_avg_pool2d(x, 5)),
        "nearest": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, 17, mode="nearest-exact")),
        "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    }
    check_dynamic(cases, calls, assert_close)


@pytest.mark.parametrize("options", [{"size": 22}, {"scale_factor": 2}, {"scale_factor": 3.3}], ids=str)
def test_nearest_reads_the_element_that_eager_does(device, options):
    check(resized(NEAREST, **options), random(2, 3, 26, 14, device=device))


@pytest.mark.parametrize("align_corners", [False, True])
def test_interpolation(device, align_corners):
    cases = resized(SMOOTH, size=9, align_corners=align_corners)
    cases |= resized(SMOOTH, scale_factor=1.7, align_corners=align_corners)
    check(cases, random(2, 3, 14, 19, device=device), assertion=assert_close)


@pytest.mark.parametrize(
    ("mode", "dims"), [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3), ("nearest", 1), ("nearest", 3)]
)
def test_gradients_of_interpolation_with_symbolic_sizes(device, mode, dims):
    def double(x):
        return F.interpolate(x, scale_factor=2, mode=mode)

    compiled = torch.compile(double, backend="fusile", dynamic=True, options={"graph_pass": lambda module: None})
    for size in (4, 5):
        x = random(size - 2, *[size] * dims, 3, device=device).movedim(-1, 1).requires_grad_()
        upstream = torch.randn_like(double(x))
        (actual,), (expected,) = (torch.autograd.grad(each(x), x, upstream) for each in (compiled, double))
        torch.testing.assert_close(actual, expected, check_stride=True)


def test_a_factor_that_changes_no_size_is_treated_as_in_eager(device):
    assert_like_eager(lambda x: F.interpolate(x, scale_factor=1.1, mode="bilinear"), random(1, 2, 5, 20, device=device))


def test_a_small_window_fuses_with_its_users(device):
    report = fusile.explain(lambda x: F.max_pool2d(x, 3, 2, 1).relu() + 1, random(2, 8, 30, 30, device=device))
    assert (len(report.kernels), report.fallbacks) == (1, [])
