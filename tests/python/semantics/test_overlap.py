"""Tensors that share memory with others, or with themselves, and are written to."""

import logging
import math

import pytest
import torch

import fusile
from eager import assert_like_eager, compile_whole


def write_both(a, b):
    a.add_(1)
    b.mul_(2)
    return a + b


def read_afterwards(a, b):
    a.add_(1)
    return b * 2, b[1:]


# Two parts of a [6, 8] matrix.
PARTS = {
    "apart": lambda m: (m[:3], m[3:]),
    "overlapping": lambda m: (m[:3], m[1:4]),
    "overlapping otherwise": lambda m: (m[2:5], m[:3]),
    "equal": lambda m: (m[:3], m[:3]),
    "of two tensors": lambda m: (m[:3], m[3:].clone()),
    "of two storages": lambda m: (m[:3], torch.from_dlpack(m.detach()[2:5])),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("first", ["of two tensors", "overlapping"])
@pytest.mark.parametrize("fn", [write_both, read_afterwards])
def test_inputs_may_overlap_otherwise_than_in_the_first_call(fn, first, dtype, device):
    compiled = compile_whole(fn)
    for name in (first, *PARTS):
        ours, theirs = (torch.arange(48, device=device).to(dtype).view(6, 8) for _ in range(2))
        torch.testing.assert_close((compiled(*PARTS[name](ours)), ours), (fn(*PARTS[name](theirs)), theirs))


def test_inputs_that_need_gradients_may_overlap_in_a_later_call(device):
    def observe(run, part):
        leaf = torch.arange(48.0, device=device).view(6, 8).requires_grad_()
        matrix = leaf * 1
        result = run(*PARTS[part](matrix))
        return result, matrix, torch.autograd.grad(result.sum(), leaf)

    compiled = compile_whole(write_both)
    for part in ("of two tensors", "overlapping"):
        torch.testing.assert_close(observe(compiled, part), observe(write_both, part))


def test_inputs_that_only_interleave_stay_compiled(device, caplog):
    compiled = compile_whole(write_both)
    compiled(*(torch.ones(6, 8, device=device)[:, :4] for _ in range(2)))
    ours, theirs = (torch.arange(48.0, device=device).view(6, 8) for _ in range(2))
    with caplog.at_level(logging.WARNING, "fusile"):
        torch.testing.assert_close((compiled(*ours.chunk(2, 1)), ours), (write_both(*theirs.chunk(2, 1)), theirs))
    assert "eager" not in caplog.text


THROUGH_REPEATS = {
    "fill": lambda y: y[None].expand(3, 4, 6).fill_(7),
    "zero a part": lambda y: y[:, :1].expand(4, 5)[1:].zero_(),
    "one repeat": lambda y: y.expand(3, 4, 6)[1].mul_(2),
    "no repeat": lambda y: y.expand(4, 6).add_(1),
    "windows": lambda y: y.unfold(1, 3, 2).fill_(7),
    "windows apart": lambda y: y.unfold(1, 2, 3).neg_(),
}


@pytest.mark.parametrize("of_input", [False, True])
@pytest.mark.parametrize("name", THROUGH_REPEATS)
def test_a_write_through_a_view_that_repeats_counts_once(name, of_input, device):
    def fn(x):
        y = x if of_input else x + 1
        THROUGH_REPEATS[name](y)
        return y * 2

    x = torch.randn(5, 6, device=device)[1:]
    x[1, 1] = math.inf
    assert_like_eager(fn, x)
    assert fusile.explain(fn, x).kernels


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")
def test_writes_that_only_eager_can_order(device):
    def masked(x):
        y = x + 1
        y.expand(3, 6).masked_fill_(torch.eye(3, 6, device=x.device) > 0, 7)
        return y

    assert_like_eager(masked, torch.randn(6, device=device))
    assert_like_eager(lambda x: x[2].add_(1) + x[0], torch.randn(6, device=device).expand(3, 6))


REFUSED = {
    "a shifted source": lambda x: x[1:].add_(x[:-1]),
    "a shifted copy": lambda x: x[1:].copy_(x[:-1]),
    "a transposed source": lambda x: x.add_(x.t()),
    "a shifted out": lambda x: torch.neg(x[1:], out=x[:-1]),
    "a destination that repeats": lambda x: x[0].expand(6, 6).add_(1),
    "its own rows": lambda x: x.index_add_(0, torch.arange(6, device=x.device), x),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_an_overlap_that_eager_refuses_is_an_error(name, dynamic, device):
    for run in (REFUSED[name], compile_whole(REFUSED[name], dynamic=dynamic)):
        with pytest.raises(RuntimeError, match="single memory location"):
            run(torch.randn(6, 6, device=device))


def test_parts_of_one_tensor_that_are_apart_stay_compiled(device):
    def fn(x):
        x[:3] += x[3:]
        x[:, 0] = x[:, 1]
        return x.mul_(x)

    assert_like_eager(fn, torch.randn(6, 6, device=device))
    assert fusile.explain(fn, torch.randn(6, 6, device=device)).kernels


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: x[0].add_(1), lambda x: x[1].fill_(7)])
def test_a_write_to_an_input_whose_windows_overlap(write, device):
    def fn(x):
        write(x)
        return x.sum(0)

    runs = torch.compile(fn, backend="fusile"), fn
    torch.testing.assert_close(*(run(torch.arange(5.0, device=device).unfold(0, 3, 1)) for run in runs))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("offset", [1, 20])
def test_a_write_through_windows_may_follow_another_to_an_input_with_an_offset(offset, dynamic, device):
    def fn(x):
        x[0] += 2
        x.unfold(1, 2, 2)[1:].mul_(3)
        return x * 1

    x = torch.arange(40.0, device=device)[offset : offset + 20].view(4, 5)
    assert_like_eager(fn, x, compiled=compile_whole(fn, dynamic=dynamic))
