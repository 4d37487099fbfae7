"""Strides, aliasing and mutation are eager's."""

import pytest
import torch
import torch.nn.functional as F

from eager import assert_like_eager, compile_whole

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "gaps and an offset": lambda x: x.repeat(1, 1, 1, 3)[..., 1::3],
    "expanded": lambda x: x[:1].expand(x.shape),
}


def views_of_an_intermediate(x):
    y = x.cos()
    return y[1], y.transpose(1, 2), y, y[:, 2:, ::2], y[:1].expand(3, -1, -1, -1)


FUNCTIONS = {
    "elementwise": lambda x: (x + 1, x.permute(3, 1, 0, 2).exp(), x.amax(1, keepdim=True)),
    "views of the input": lambda x: (x[1:, 1], x.transpose(0, 2), x + 1),
    "views of an intermediate": views_of_an_intermediate,
    "equal values stay apart": lambda x: (x * 1, x.clone(), x + 1, x + 1),
    "library result": lambda x: (x[0, 0] @ x[0, 0].T, F.conv2d(x, x[:, :, :1, :1])[:, 1:]),
    # Tracing gets the strides of these wrong.
    "group norm": lambda x: F.group_norm(x, 2).relu(),
    "channel shuffle": lambda x: F.channel_shuffle(x, 2) + 1,
    "log sigmoid": lambda x: F.logsigmoid(x) + 1,
    "power of a number": lambda x: 2**x + 1,
    "scatter": lambda x: (x.diagonal_scatter(x[0, :2].permute(1, 2, 0) + 9), x.select_scatter(x[0] + 9, 0, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_outputs(name, layout, device):
    if (name, layout, device) == ("channel shuffle", "transposed", "cuda"):
        pytest.skip("eager itself raises")
    assert_like_eager(FUNCTIONS[name], LAYOUTS[layout](torch.randint(-3, 4, (2, 4, 5, 6), device=device).float()))


def test_outputs_that_are_not_fresh_tensors(device):
    def fn(x):
        y = x + 1
        return y, y, x, x.shape[0] * 2, y[:0]

    assert_like_eager(fn, torch.randn(5, 3, device=device), compiled=compile_whole(fn, dynamic=True))


def test_outputs_share_memory_across_dtypes(device):
    def fn(x):
        y = x + 1
        return y, y[1:].view(torch.int16), x[1:].view(torch.int32)

    assert_like_eager(fn, torch.randn(6, 4, device=device)[1:])


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return a + b


def read_before_write(a, b):
    product = a @ b
    a.mul_(2)
    return product, a


MUTATIONS = {
    "whole": lambda a, b: a.add_(b),
    "slice": lambda a, b: a[1:3].copy_(b[:2]).sum(),
    "transpose of itself": lambda a, b: a.copy_(a.T.clone()) + b,
    "swap": swap,
    "library result": lambda a, b: a.copy_(a @ b)[0],
    "library reads the old value": read_before_write,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation(name, dtype, device):
    a, b = torch.randint(-3, 4, (2, 40, 40), device=device).to(dtype)
    assert_like_eager(MUTATIONS[name], a.clone(), b.clone())


def test_mutation_leaves_a_copy_on_write_twin_alone():
    original = torch.zeros(8)
    twin = torch._lazy_clone(original)
    compile_whole(lambda x: x.add_(1))(twin)
    assert (original.sum(), twin.sum()) == (0, 8)


def test_alignment_is_checked_on_every_call(device):
    def fn(x, y):
        return x * y + 1

    compiled = compile_whole(fn)
    memory = torch.randn(1100, device=device)
    for left, right in [(0, 0), (1, 0), (0, 3), (5, 7), (0, 0)]:
        assert_like_eager(fn, memory[left : left + 1024], memory[right : right + 1024], compiled=compiled)


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexing_follows_the_layout_of_its_indices(device, dynamic):
    def fn(x, index):
        return x[index], x[:, index], x[index, :, index], x[index, index[:1]], x.permute(2, 0, 1)[:, index]

    x, index = torch.randn(4, 5, 6, device=device), torch.randint(4, (3, 7), device=device).t()
    assert_like_eager(fn, x, index, compiled=compile_whole(fn, dynamic=dynamic))
