"""Inputs at the edges of what a tensor can be."""

import pytest
import torch

from eager import assert_like_eager, compile_whole

INPUTS = {
    "0-d": lambda x: x[3],
    "empty": lambda x: x[:0].view(0, 3),
    "empty rows": lambda x: x[:0].view(3, 0),
    "overlapping windows": lambda x: x.unfold(0, 9, 2),
    "meta": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", INPUTS)
def test_unusual_input(name, dynamic, device):
    def fn(x):
        return x * 2 + 1, x.sum(-1), x.softmax(0), x[None]

    x = INPUTS[name](torch.randn(41, device=device))
    assert_like_eager(fn, x, compiled=compile_whole(fn, dynamic=dynamic))


ALIASES = {
    "the same": lambda x: (x, x),
    "shifted": lambda x: (x[1:], x[:-1]),
    "transposed": lambda x: (x, x.T),
    "interleaved": lambda x: (x[::2], x[1::2]),
}


@pytest.mark.parametrize("name", ALIASES)
def test_one_of_two_aliased_inputs_is_mutated(name, device):
    def fn(a, b):
        a.add_(b * 2)
        return a + b

    actual = torch.randn(40, 40, device=device)
    expected = actual.clone()
    torch.testing.assert_close(compile_whole(fn)(*ALIASES[name](actual)), fn(*ALIASES[name](expected)))
    torch.testing.assert_close(actual, expected)


def test_more_than_2_to_the_31_elements(device):
    compiled = compile_whole(lambda x: x.sum(dtype=torch.int64), dynamic=True)
    row = torch.ones(2**16, dtype=torch.uint8, device=device)
    for rows in (5, 2**15 + 3):
        assert compiled(row.expand(rows, -1)).item() == rows * 2**16


def test_elements_more_than_2_to_the_32_apart(device):
    x = torch.empty_strided((3, 64), (2**31 + 64, 1), dtype=torch.uint8, device=device)  # the gaps are never touched
    x.copy_(torch.arange(192).view(3, 64))
    assert compile_whole(lambda x: x.add_(1).amax(1))(x).tolist() == [64, 128, 192]
    assert x[2, 0] == 129


def test_an_input_may_overlap_a_mutated_one_in_a_later_call(device):
    def reverse(x, y):
        x.copy_(y.flip(0))

    compiled = torch.compile(reverse, backend="fusile")
    compiled(torch.zeros(4096, device=device), torch.ones(4096, device=device))
    x = torch.arange(4096.0, device=device)
    compiled(x, x[:])
    assert torch.equal(x, torch.arange(4096.0, device=device).flip(0))


def test_as_strided_counts_from_the_storage_after_a_write_to_an_offset_input(device):
    def function(x):
        x[0] = 5
        x.as_strided((1,), (1,), 5).add_(1)
        return x.as_strided((2,), (1,), 5) + 1

    ours, theirs = (torch.arange(10.0, device=device) for _ in range(2))
    assert torch.equal(torch.compile(function, backend="fusile")(ours[4:]), function(theirs[4:]))
    assert torch.equal(ours, theirs)


def test_a_jagged_input_runs():
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    torch.testing.assert_close(
        torch.compile(lambda x: (x.sin() * 2).values(), backend="fusile")(x), x.values().sin() * 2
    )
