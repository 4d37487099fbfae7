"""Reductions that read their data once: online softmax, rows with columns, and group norm in channels-last."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusile
from against_eager import assert_close, random
from fusile._backend import Backend, Debug

BACKENDS = [
    pytest.param("fusile", id="chosen"),
    *(pytest.param(Backend(debug=Debug(schedule_seed=s)), id=str(s)) for s in range(5)),
]


def assert_as_in_float64(function, *args, backend="fusile", dynamic=False):
    actual = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    expected = function(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    for ours, exact in zip(actual, expected, strict=True):
        assert_close(ours, exact.to(ours.dtype))


@pytest.mark.parametrize("backend", BACKENDS)
def test_long_softmax_rows_with_rising_maxima_and_infinities(backend, device):
    x = random(20, 150_001, device=device) + torch.linspace(0, 30, 150_001, device=device)
    x[1, :100_000] = x[2] = -math.inf
    x[3, 70_000] = math.inf
    x[4, 140_000] = math.nan
    x[5] -= 1000
    for function in (torch.softmax, torch.logsumexp, torch.log_softmax):
        assert_as_in_float64(lambda x, function=function: [function(x, 1)], x, backend=backend)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("backend", BACKENDS)
def test_long_rows_find_positions_and_spreads_in_parts(backend, dim, device):
    x = random(12, 9000, device=device).round()
    x[1] += 1000
    x[2] = 0.1
    x[3, [4000, 8000]] = math.nan
    x[4, 5000] = math.inf
    x[5, 0] = 100
    x[6] = math.inf
    x[7] += torch.linspace(50, 0, 9000, device=device)
    x = x if dim == 1 else x.t().contiguous()
    for function in (
        lambda x: [x.argmin(dim)],
        lambda x: x.max(dim),
        lambda x: [x.nan_to_num(0, 0).int().argmax(dim)],
        lambda x: [x.var(dim), x.mean(dim)],
        lambda x: [x.logsumexp(dim)],
    ):
        assert_as_in_float64(function, x, backend=backend)
    variance, mean = torch.compile(torch.var_mean, backend=backend)(x, dim)
    assert (variance[2], mean[2]) == (0, x.select(1 - dim, 2)[0])


def norm_gradients(gradient, x, weight, mean, scale):
    return torch.ops.aten.native_layer_norm_backward(
        gradient, x, weight.shape, mean, scale, weight, weight, [True, True, True]
    )


def norm_arguments(rows, width, device):
    x = random(*rows, width, device=device)
    gradient = x.flip(0).sin() / math.sqrt(math.prod(rows))
    return gradient, x, random(width, device=device), x.mean(-1, True), x.var(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("rows", "width", "dynamic"), [((7, 300), 256, False), ((50,), 10_001, False), ((333,), 40, True)]
)
def test_the_backward_of_layer_norm(rows, width, dynamic, backend, device):
    assert_as_in_float64(norm_gradients, *norm_arguments(rows, width, device), backend=backend, dynamic=dynamic)


def test_rows_and_columns_share_a_pass(device):
    assert len(fusile.explain(norm_gradients, *norm_arguments((4096,), 512, device)).kernels) == 1

    def margins(x):
        return x.sum(1), x.amax(0), (x > 0).sum(0)

    x = random(1000, 70, device=device)
    assert len(fusile.explain(margins, x).kernels) == 1
    assert_as_in_float64(margins, x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_group_norm_in_channels_last_with_an_outlier(dynamic, device):
    x = random(3, 30, 19, 21, device=device) + 3
    x[:, :, 0, 0] = 30
    x = x.contiguous(memory_format=torch.channels_last)
    assert_as_in_float64(lambda x, w: [F.group_norm(x, 6, w, -w)], x, random(30, device=device), dynamic=dynamic)


def test_cross_entropy_stores_no_probabilities(device):
    logits, labels = random(64, 5001, device=device), torch.arange(64, device=device)
    assert all(kernel.schedule == "reduction" for kernel in fusile.explain(F.cross_entropy, logits, labels).kernels)
    assert_as_in_float64(lambda *args: [F.cross_entropy(*args)], logits, labels)
