"""Clones are dropped and equal values shared. No operator that looks at memory may be able to tell."""

import pytest
import torch
import torch.nn.functional as F

from eager import assert_like_eager, compile_whole


def complex_view_then_update(x):
    view = torch.view_as_complex(x.clone())
    x.add_(1)
    return view


def complex_view_and_its_base(x):
    base = x * 2
    return torch.view_as_complex(base), base, base[1:], x * 2


SEES_STORAGE = {
    "a diagonal of a cloned row": lambda x: x[1].clone().fill_diagonal_(0),
    "a complex view of a clone": complex_view_then_update,
    "a complex view of a cloned slice": lambda x: torch.view_as_complex(x.flatten()[1:-1].clone().view(-1, 2)),
    "a complex view and its base": complex_view_and_its_base,
}


@pytest.mark.parametrize("name", SEES_STORAGE)
def test_operators_see_eagers_storage(device, name):
    assert_like_eager(SEES_STORAGE[name], torch.randn(3, 2, 2, device=device))


def test_a_clone_of_misaligned_bytes_is_aligned(device):
    def decode(data):
        matrix = data.clone().view(torch.float32).view(2, 2)
        return matrix @ matrix, matrix + 1

    data = torch.cat([torch.zeros(1, dtype=torch.uint8), torch.randn(4).view(torch.uint8)]).to(device)
    assert_like_eager(decode, data[1:])


def test_as_strided_counts_from_the_storage_on_every_call(device):
    def pick(x):
        return x.as_strided((2,), (1,), 3) * 2

    whole, compiled = torch.randn(12, device=device), compile_whole(pick)
    for start in (2, 1):
        assert_like_eager(pick, whole[start : start + 8], compiled=compiled)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (F.channel_shuffle(x, 2) * 1.1).relu(),
        lambda x: F.pad(x, (1, 1, 0, 0), mode="reflect") * 0.9,
        lambda x: x.reshape(6, -1).t().reshape(10, -1).t().reshape(x.shape),
    ],
    ids=["shuffles", "reflections", "transposed reshapes"],
)
def test_long_chains_of_tangled_views_compile(device, step):
    def chain(x):
        for _ in range(40):
            x = step(x)
        return x

    assert_like_eager(chain, torch.randn(1, 58, 5, 3, device=device))


def test_memory_given_to_an_input_is_not_reused(device):
    def rebind(x, z, y):
        x.data = y * 2 + 1
        z.data = y.logcumsumexp(-1).flip(0) + 1
        return y.sum()

    compiled = torch.compile(rebind, backend="fusile")
    calls = [[torch.randn(64, 64, device=device) for _ in range(3)] for _ in range(3)]
    for arguments in calls:
        compiled(*arguments)
    for x, z, y in calls:
        assert torch.equal(x, y * 2 + 1)
        assert torch.equal(z, y.logcumsumexp(-1).flip(0) + 1)


def copied_in(x):
    y = x + 1
    x.copy_(y)
    return y, y[1], x[1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [copied_in, lambda x: x.mul_(2).T[1:], lambda x: x[1].add_(1).view(torch.int32)])
def test_only_what_views_a_written_input_in_eager_does(fn, dynamic, device):
    assert_like_eager(fn, torch.randn(5, 6, device=device)[1:], compiled=compile_whole(fn, dynamic=dynamic))
