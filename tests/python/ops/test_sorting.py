"""Routing and sampling: short sorts, one-hot writes, histograms, and drawing a token."""

import pytest
import torch
import torch.nn.functional as F

import fusile
from against_eager import FLOATS, INTEGERS, assert_identical, awkward_values, random
from eager import assert_like_eager, compile_whole


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_sorting_is_stable_and_puts_nan_last(dtype, device):
    def fn(x):
        return [*x.sort(stable=True), *x.sort(stable=True, descending=True), *x.sort(dim=0, stable=True)]

    x = awkward_values(dtype)[torch.randint(32, (7, 45))].to(device)
    assert fusile.explain(fn, x).fallbacks == []
    # At this length, PyTorch 2.11's GPU sort puts a NaN whose sign bit is set first. Its CPU sort does not.
    for actual, expected in zip(compile_whole(fn)(x), fn(x.cpu()), strict=True):
        assert_identical(actual.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32], ids=str)
def test_topk_of_a_dtype_that_often_ties_has_eagers_indices(dtype, device):
    x = torch.randint(4, (50, 10), device=device).to(dtype)
    assert torch.equal(compile_whole(lambda x: x.topk(3).indices)(x), x.topk(3).indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("length", "count"), [(8, 2), (5, 5), (33, 20), (300, 8)])
def test_topk_takes_the_earlier_of_equal_elements(length, count, dtype, device):
    def fn(x):
        return [*x.topk(count), *x.T.topk(count, 0, largest=False)]

    x = awkward_values(dtype)[torch.randint(32, (19, length))].to(device) + 0
    assert fusile.explain(fn, x).fallbacks == []
    orders = [*x.sort(stable=True, descending=True), *x.sort(stable=True)]
    largest, smallest = [each[:, :count] for each in orders[:2]], [each[:, :count].T for each in orders[2:]]
    for actual, expected in zip(compile_whole(fn)(x), [*largest, *smallest], strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("fn", [lambda x: x.topk(3, sorted=False), lambda x: x.repeat(1, 9).sort(stable=True)])
def test_unsorted_results_and_long_rows_are_eagers(fn, device):
    assert_like_eager(fn, random(6, 16, device=device))


def route(logits):
    weights, experts = logits.softmax(-1).topk(2)
    weights = weights / weights.sum(-1, keepdim=True)
    gates = torch.zeros_like(logits).scatter(1, experts, weights)
    return gates, F.one_hot(experts, 8).sum((0, 1)), torch.histc(experts.float(), 8, 0, 7), experts


def test_routing_fuses_and_has_a_gradient(device):
    logits = random(200, 8, device=device)
    assert_like_eager(route, logits)
    report = fusile.explain(route, logits)
    assert report.fallbacks == []
    assert len(fusile.explain(lambda x: route(x)[0], logits).kernels) <= 3
    logits.requires_grad_()
    gradients = (torch.autograd.grad(fn(logits)[0].square().sum(), logits) for fn in (compile_whole(route), route))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("bounds", [(10, -1, 1), (7, 0.1, 0.8), (1, 0, 3), (5, 0, 0)])
def test_histograms_put_edges_where_eager_does(bounds, dtype, device):
    x = torch.cat([torch.arange(-30, 31, dtype=dtype) / 10, torch.randn(500, dtype=dtype)]).to(device)
    x = x if bounds[1] == bounds[2] else torch.cat([x, awkward_values(dtype).to(device)])
    assert_like_eager(lambda x: torch.histc(x, *bounds), x)


def test_a_few_writes_to_a_constant_need_no_scatter(device):
    def fn(index, values):
        rows, full = torch.arange(5, device=device), torch.full((5, 9), 2.0, device=device)
        return (
            full.scatter(1, index[:, :1], values),
            full.scatter_add(1, index, values),
            full.scatter_reduce(1, index, values, "amin"),
            full.index_put((rows, index[:, 0] - 9), values[:, 0], accumulate=True),
            full.T.index_fill(0, index[0], 7),
            full.index_add(1, index[1], values),
        )

    index, values = torch.randint(3, 6, (5, 4), device=device), random(5, 4, device=device)
    assert_like_eager(fn, index, values)
    assert "scatter" not in [kernel.schedule for kernel in fusile.explain(fn, index, values).kernels]


@pytest.mark.parametrize("bad", [-1, 9])
@pytest.mark.parametrize("fn", [lambda index: torch.zeros(2, 9).scatter(1, index, 1.0), lambda x: F.one_hot(x, 9)])
def test_such_a_write_checks_its_index(fn, bad):
    with pytest.raises(RuntimeError, match="out of"):
        compile_whole(fn)(torch.tensor([[0], [bad]]))


def sample(logits):
    logits = logits / 0.8
    logits = logits.masked_fill(logits < logits.topk(5).values[:, -1:], -torch.inf)
    ordered, tokens = logits.sort(descending=True)
    chances = ordered.softmax(-1)
    chances = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)
    return tokens.gather(1, torch.multinomial(chances, 1))


def test_sampling_has_eagers_distribution(device):
    logits = torch.linspace(-40, 2, 100, device=device).expand(20_000, -1)
    ours, theirs = (fn(logits).flatten().bincount(minlength=100) for fn in (compile_whole(sample), sample))
    assert torch.equal(ours > 0, theirs > 0)
    assert ((ours - theirs).abs() <= 5 * (ours + theirs).sqrt()).all()
    assert "aten.multinomial.default" not in fusile.explain(sample, logits).fallbacks


@pytest.mark.parametrize("row", [[0.0, 0.0], [1.0, -1.0], [1.0, torch.nan], [1.0, torch.inf]])
def test_sampling_refuses_what_is_no_distribution(row):
    with pytest.raises(RuntimeError, match="probability"):
        compile_whole(lambda x: torch.multinomial(x, 1))(torch.tensor([[1.0, 1.0], row]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exponential_times_are_positive_and_finite(dtype, device):
    times = compile_whole(lambda x: torch.empty_like(x).exponential_(0.5))(
        torch.zeros(1 << 20, dtype=dtype, device=device)
    )
    assert times.min() > 0 and times.isfinite().all()
    torch.testing.assert_close([each.item() for each in torch.std_mean(times.double())], [2.0, 2.0], rtol=0.01, atol=0)
