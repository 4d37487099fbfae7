"""What the tests of matrix products share."""

import torch

import fusile


def assert_as_accurate_as_eager(actual, expected, exact):
    assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
    # cuBLAS and MKL add up in other orders, whose errors in float32 differ by a small factor.
    allowed = 4 if actual.dtype == torch.float32 else 1.05
    assert (actual.double() - exact).norm() <= allowed * (expected.double() - exact).norm()


def schedules_of(fn, *arguments, **keywords):
    report = fusile.explain(fn, *arguments, **keywords)
    assert report.fallbacks == []
    return [kernel.schedule for kernel in report.kernels]


def integers(*shape):
    return torch.randint(-4, 5, shape).float()


def laid_out(tensor, dice):
    """With its dimensions in any order, and perhaps gaps between its rows."""
    order = dice.sample(range(tensor.dim()), tensor.dim())
    padded = torch.empty_permuted([size + dice.choice([0, 0, 3]) for size in tensor.shape], order)
    return padded[tuple(map(slice, tensor.shape))].copy_(tensor)
