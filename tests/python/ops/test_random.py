"""Dropout and the `rand` family. Each statistical bound is about five standard deviations, and the seeds are fixed."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusile
from eager import assert_like_eager, compile_whole
from fusile._backend import Backend, Debug
from releases import fails_in_2_11

COUNT = 2**20

# With the mean and the variance, for `x` all ones.
DRAWS = {
    "rand": (lambda x: torch.rand(x.shape, device=x.device, dtype=x.dtype), 1 / 2, 1 / 12),
    "rand_like": (torch.rand_like, 1 / 2, 1 / 12),
    "uniform_": (lambda x: x.clone().uniform_(-3, 5), 1, 64 / 12),
    "randn": (lambda x: torch.randn(x.shape, device=x.device, dtype=x.dtype), 0, 1),
    "randn_like": (torch.randn_like, 0, 1),
    "normal_": (lambda x: x.clone().normal_(2, 3), 2, 9),
    "randint": (lambda x: torch.randint(10, x.shape, device=x.device), 4.5, 99 / 12),
    "randint_like": (lambda x: torch.randint_like(x, -7, 4, dtype=torch.int8), -2, 10),
    "bernoulli_": (lambda x: x.new_empty(x.shape).bernoulli_(0.3), 0.3, 0.21),
    "bernoulli": (lambda x: torch.bernoulli(x, 0.3), 0.3, 0.21),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.25),
    "dropout1d": (lambda x: F.dropout1d(x[..., None], 0.5), 1, 1),
}


def draw_all(x):
    return [draw(x) for draw, _, _ in DRAWS.values()]


def largest_correlation(rows):
    return (torch.corrcoef(torch.stack([row.flatten().double() for row in rows])).fill_diagonal_(0)).abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_draws_fuse_and_have_the_right_mean_and_variance(dtype, device):
    results = []
    x = torch.ones(1024, 1024, dtype=dtype, device=device)
    assert fusile.explain(lambda x: results.extend(draw_all(x)), x).fallbacks == []
    for (name, (_, mean, variance)), result in zip(DRAWS.items(), results, strict=True):
        assert result.double().mean().item() == pytest.approx(mean, abs=5 * math.sqrt(variance / COUNT)), name
        assert result.double().var().item() == pytest.approx(variance, rel=5 * math.sqrt(3 / COUNT)), name
    assert largest_correlation(results) < 5.5 / math.sqrt(COUNT)


def test_equal_draws_neighbours_and_calls_are_independent(device):
    compiled = compile_whole(lambda x: (torch.rand_like(x), torch.rand_like(x)))
    x = torch.ones(COUNT, device=device)
    first, twin = compiled(x)
    shifted = [first.roll(lag) for lag in (1, 2, 8, 1024, 65536)]
    assert largest_correlation([first, twin, *compiled(x), *shifted]) < 5 / math.sqrt(COUNT)


@pytest.mark.parametrize("draw", [torch.rand_like, lambda x: torch.special.ndtr(torch.randn_like(x))])
def test_pairs_of_neighbours_fill_the_square_evenly(draw, device):
    cells = (compile_whole(draw)(torch.ones(COUNT, 2, device=device)) * 32).long().clamp(max=31)
    counts = torch.bincount(cells[:, 0] * 32 + cells[:, 1], minlength=1024)
    chi_squared = ((counts - 1024) ** 2 / 1024).sum().item()
    assert chi_squared == pytest.approx(1023, abs=5 * math.sqrt(2 * 1023))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_floats_never_reach_the_upper_bound(dtype, device):
    x = torch.ones(COUNT, dtype=dtype, device=device)
    unit, ranged = compile_whole(lambda x: (torch.rand_like(x), x.clone().uniform_(2, 4)))(x)
    assert (unit.min(), ranged.min()) == (0, 2)
    assert 0.99 < unit.max() < 1
    assert 3.98 < ranged.max().item() < 4


def test_a_seed_gives_the_same_numbers_under_any_schedule_layout_and_threads(device):
    def numbers(x, threads=1, **compile_kwargs):
        torch.compiler.reset()
        torch.set_num_threads(threads)
        torch.manual_seed(3)
        return torch.compile(lambda x: F.dropout(x) + torch.randn_like(x), **{"backend": "fusile", **compile_kwargs})(x)

    usual, x = torch.get_num_threads(), torch.ones(301, 517, device=device)
    try:
        expected = numbers(x)
        others = [numbers(x, 3), numbers(x.T.contiguous().T), numbers(x, dynamic=True)]
        others += [numbers(x, 2, backend=Backend(debug=Debug(schedule_seed=seed))) for seed in range(3)]
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(other, expected) for other in others)


def test_draws_have_eagers_dtypes_and_strides(device):
    x = torch.ones(6, 10, dtype=torch.bfloat16, device=device).T[::2]
    actual, expected = (
        [(y.dtype, y.shape, y.stride()[:2]) for y in fn(x)] for fn in (compile_whole(draw_all), draw_all)
    )
    assert actual == expected


def test_eager_random_gives_eagers_numbers(device):
    compiled = compile_whole(draw_all, options={"eager_random": True})
    assert_like_eager(draw_all, torch.ones(6, 10, device=device), compiled=compiled)


@pytest.mark.parametrize("p", [fails_in_2_11(0, "it is traced as a clone"), 1])
def test_dropout_of_nothing_or_everything(p, device):
    assert_like_eager(lambda x: F.dropout(x, p), torch.randn(50, device=device))


@pytest.mark.parametrize(
    "bad", [lambda x: x.uniform_(3, 2), lambda x: x.bernoulli_(1.5), lambda x: torch.randint(4, 4, [3])]
)
def test_bad_arguments_still_raise(bad):
    with pytest.raises(RuntimeError):
        torch.compile(bad, backend="fusile")(torch.ones(3))


def dropped(x):
    return torch.dropout(x, 0.5, True).exp()


@pytest.mark.parametrize("eager_random", [False, True])
@pytest.mark.parametrize("where", ["nowhere", "inside", "outside"])
def test_the_backward_uses_the_forwards_mask_wherever_the_checkpoint_is(where, eager_random, device):
    def checkpointed(fn):
        return lambda x: checkpoint(fn, x, use_reentrant=False)

    compiled = compile_whole(
        checkpointed(dropped) if where == "inside" else dropped, options={"eager_random": eager_random}
    )
    x = torch.randn(50, 4, device=device, requires_grad=True)
    y = (checkpointed(compiled) if where == "outside" else compiled)(x)
    y.sum().backward()
    assert 60 < (y == 1).sum() < 140
    torch.testing.assert_close(x.grad, torch.where(y == 1, 0, 2 * y))


def test_a_draw_inside_a_branch_follows_the_seed(device):
    compiled = compile_whole(lambda x: torch.cond(x.sum() > 0, torch.rand_like, torch.zeros_like, [x]))
    x = torch.ones(100, device=device)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(0)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(second, first)


def test_each_dropouts_mask_is_drawn_by_the_kernel_that_uses_it(device):
    def layers(x):
        for _ in range(14):
            x = F.layer_norm(F.dropout(x, 0.1), [512]).sort().values
        return x

    report = fusile.explain(layers, torch.randn(2048, 512, device=device, requires_grad=True))
    masks = [kernel.ops.count("aten.ge.Scalar") for kernel in report.kernels]
    assert [count for count in masks if count] == [1] * 14


@pytest.mark.parametrize("trains", [False, True])
def test_with_eager_random_an_unused_draw_moves_the_generator_on(device, trains):
    def fn(x):
        torch.rand(3, device=device)
        F.dropout(x)
        return x.sin() * torch.rand_like(x)

    def observe(run):
        torch.manual_seed(0)
        x = torch.ones(8, device=device, requires_grad=trains)
        y = run(x)
        return y, torch.autograd.grad(y.sum(), x) if trains else (), torch.rand(2, device=device)

    torch.testing.assert_close(
        observe(torch.compile(fn, backend="fusile", options={"eager_random": True})), observe(fn)
    )
