"""A tensor keeps its strides when it is written to, and so do the results that follow its order."""

import pytest
import torch

from against_eager import random
from eager import assert_like_eager, compile_whole


def some_rows(x):
    return torch.arange(2, device=x.device) * 2


IN_PLACE = [
    lambda x, y: x.masked_fill_(y > 0, 1),
    lambda x, y: x.__setitem__(y > 0, 2.0),
    lambda x, y: x.masked_scatter_(y > 0, y),
    lambda x, y: x.index_copy_(0, some_rows(x), y[:2]),
    lambda x, y: x.index_add_(0, some_rows(x), y[:2]),
    lambda x, y: x.scatter_(0, some_rows(x).view(2, 1, 1), 3.0),
    lambda x, y: x.tril_(),
    lambda x, y: x.transpose(0, 1).tril_(),
    lambda x, y: x[1:].triu_(),
    lambda x, y: x.bernoulli_(1.0),
    lambda x, y: x.cumsum_(0),
    lambda x, y: x.renorm_(2, 0, 1.0),
    lambda x, y: x.baddbmm_(y, y[:, :1].expand(-1, y.size(2), -1)),
    lambda x, y: torch._foreach_add_([x], [y]),
]
LAYOUTS = {
    "contiguous": lambda device: random(3, 4, 5, device=device),
    "permuted": lambda device: random(5, 3, 4, device=device).permute(1, 2, 0),
    "gaps": lambda device: random(5, 3, 8, device=device).permute(1, 2, 0)[:, ::2],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place_operators(device, layout, dynamic):
    def function(y, *inputs):
        results = []
        for write, x in zip(IN_PLACE, inputs, strict=True):
            made = x * 2
            write(made, y)
            write(x, y)
            results += [made, made + 1, x + 1]
        return results

    inputs = [LAYOUTS[layout](device) for _ in IN_PLACE]
    y = random(3, 4, 5, device=device)
    assert_like_eager(function, y, *inputs, compiled=compile_whole(function, dynamic=dynamic))


@pytest.mark.parametrize("dynamic", [False, True])
def test_out_arguments(device, dynamic):
    def function(x):
        sines, values = x.new_empty(x.shape), x.new_empty(x.shape)
        positions = x.new_empty(x.shape, dtype=torch.int64)
        torch.sin(x, out=sines)
        torch.cummax(x, 0, out=(values, positions))
        return sines, sines + 1, values, positions

    assert_like_eager(function, LAYOUTS["permuted"](device), compiled=compile_whole(function, dynamic=dynamic))


def test_gradients_pass_through_the_write(device):
    def function(x):
        return (x * x).masked_fill_(x > 0, 1).tril_().exp()

    x = LAYOUTS["permuted"](device).requires_grad_()
    actual, expected = compile_whole(function)(x), function(x)
    torch.testing.assert_close(actual, expected, check_stride=True)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda target, source: target.copy_(source),
        lambda target, source: target.add_(source),
        lambda target, source: torch._foreach_add_([target], [source]),
        lambda target, source: torch.gt(source, 0, out=target),
        lambda target, source: target.index_add_(0, torch.arange(4, device=source.device), source.half()),
    ],
)
def test_a_source_that_views_a_tensor_just_written_is_only_read(device, write, dynamic):
    def function(x, target):
        base = x * 1
        view = base.t()
        base.add_(1)
        write(target, view)
        view.mul_(3)
        return base, view

    x, target = random(4, 4, device=device), torch.zeros(4, 4, dtype=torch.float16, device=device)
    assert_like_eager(function, x, target, compiled=compile_whole(function, dynamic=dynamic))
