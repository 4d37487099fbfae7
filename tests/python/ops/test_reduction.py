"""Reductions, softmax, norms and losses."""

import math

import pytest
import torch
import torch.nn.functional as F

from against_eager import (
    FLOATS,
    assert_close,
    assert_equal,
    check,
    check_against_float64,
    check_dynamic,
    random,
)

EXACT = {
    "amax": lambda x: (x.amax(1), x.amin((0, 2), keepdim=True), x.max(), x.min(), *x.aminmax(dim=-1)),
    "with positions": lambda x: (*x.max(1), *x.min(-1, keepdim=True), *x[0, 0, 0].max(0)),
    "truth": lambda x: (x.any(), x.all(1), x.any((0, 2), keepdim=True), x.all(()), x.count_nonzero(1)),
}
POSITIONS = {"argmax": lambda x: (x.argmax(), x.argmin(0), x.argmax(-1, keepdim=True), x.mT.argmin(keepdim=True))}
WHOLE_SUMS = {"sums": lambda x: (x.sum(), x.sum((0, -1)), x.sum(1, dtype=torch.int8), x.prod(0), x[:0].prod(0))}
STATISTICS = {
    "sum": lambda x: (x.sum(), x.sum((2, 0), keepdim=True), x.nansum(1), x[0, 0, 0].sum(0), x[:, :0].sum(1)),
    "mean": lambda x: (x.mean(), x.mean(1), x[:, :0].mean(1), x[:, :2].prod(1)),
    "variance": lambda x: (x.var(), x.std(1), *torch.var_mean(x, (0, 2), correction=0), *torch.std_mean(x, -1)),
    "logsumexp": lambda x: (x.logsumexp(1), x.logsumexp((0, 2), keepdim=True)),
    "norms": lambda x: [torch.linalg.vector_norm(x, order, -1) for order in (0, 1, 2, 3, math.inf, -math.inf)],
    "softmax": lambda x: (x.softmax(-1), x.softmax(0), x.log_softmax(1), torch.ops.aten._safe_softmax(x, -1)),
}
# These take an input of sizes (a, 6, b, 6), a weight, a bias, and a positive tensor.
NORMS = {
    "layer": lambda x, w, b, v: (F.layer_norm(x, (6,), w, b), F.layer_norm(x, x.shape[2:]), F.layer_norm(x, (6,), w)),
    "rms": lambda x, w, b, v: (F.rms_norm(x, (6,), w, 1e-6), F.rms_norm(x, (6,), eps=1e-3)),
    "group": lambda x, w, b, v: (F.group_norm(x, 2, w, b), F.group_norm(x[:, :, 0], 3), F.instance_norm(x, weight=w)),
    "batch": lambda x, w, b, v: (F.batch_norm(x, b, v, w, b), F.batch_norm(x[:, :, 0, 0], b, v)),
    "batch statistics": lambda x, w, b, v: F.batch_norm(x, None, None, w, b, training=True),
}


def norm_arguments(shape, dtype, device):
    weight, bias, spread = random(3, 6, dtype=dtype, device=device)
    return random(*shape, dtype=dtype, device=device), weight.clone(), bias.clone(), spread.abs() + 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64], ids=str)
def test_integer_reductions_are_exact(device, dtype):
    cases = EXACT | WHOLE_SUMS | ({} if dtype == torch.bool else POSITIONS)
    check(cases, random(3, 5, 37, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_extremes_find_the_first_tie_or_nan(device, dtype):
    x = random(3, 5, 37, dtype=dtype, device=device).round()
    x[1, 2, 9], x[1, 2, 30], x[2, 0, 4], x[0, 1] = math.nan, math.nan, math.inf, -math.inf
    check(EXACT | POSITIONS, x, assertion=assert_equal)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_statistics_are_close_to_float64(device, dtype):
    check_against_float64(STATISTICS, random(3, 5, 37, dtype=dtype, device=device))


def test_statistics_with_symbolic_sizes(device):
    calls = [(random(*shape, device=device),) for shape in [(3, 5, 37), (4, 3, 2), (2, 9, 130)]]
    check_dynamic(STATISTICS | POSITIONS, calls, assert_close)


def test_softmax_of_rows_that_are_not_finite(device):
    x = random(1, 5, 37, device=device)
    x[0, 0], x[0, 1, :36], x[0, 2, 3], x[0, 3, 3] = -math.inf, -math.inf, math.inf, math.nan
    check({name: STATISTICS[name] for name in ("softmax", "logsumexp")}, x, assertion=assert_close)


def test_variance_keeps_its_digits_far_from_zero(device):
    check_against_float64({"var": lambda x: (x.var(1), x.std())}, random(24, 1031, device=device) + 2000)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_norms_are_close_to_float64(device, dtype):
    check_against_float64(NORMS, *norm_arguments((3, 6, 5, 6), dtype, device))


def test_norms_with_symbolic_sizes(device):
    calls = [norm_arguments(shape, torch.float32, device) for shape in [(3, 6, 5, 6), (2, 6, 9, 6)]]
    check_dynamic(NORMS, calls, assert_close)


def test_norms_give_the_statistics_that_training_keeps(device):
    def batch(x, w, b, v):
        mean, variance = b.clone(), v.clone()
        return F.batch_norm(x, mean, variance, w, b, training=True, momentum=0.3), mean, variance

    cases = {
        "layer": lambda x, w, b, v: torch.native_layer_norm(x, (6,), w, b, 1e-5),
        "group": lambda x, w, b, v: torch.native_group_norm(x, w, b, 3, 6, 30, 2, 1e-5),
        "batch": batch,
    }
    check(cases, *norm_arguments((3, 6, 5, 6), torch.float32, device), assertion=assert_close)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses_are_close_to_float64(device, reduction):
    cases = {
        "cross entropy": lambda x, y, labels: (
            F.cross_entropy(x, labels, reduction=reduction),
            F.cross_entropy(x, labels, y[0].abs(), reduction=reduction),
            F.nll_loss(x[0], labels[0], reduction=reduction),
            F.nll_loss(x.t()[None, :, None], labels[None, None], reduction=reduction),
            F.nll_loss(x[1:2], labels[1:2], reduction=reduction),
        ),
        "distances": lambda x, y, labels: [
            loss(x, y, reduction=reduction) for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss)
        ],
        "binary": lambda x, y, labels: F.binary_cross_entropy_with_logits(
            x, y.sigmoid(), y[0].abs(), reduction=reduction, pos_weight=y[1].abs()
        ),
    }
    x, y = random(2, 5, 9, device=device)
    check_against_float64(cases, x.clone(), y.clone(), torch.tensor([3, -100, 8, 0, 3], device=device))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("odd_one", range(4))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_binary_loss_of_mixed_dtypes_has_eagers(dtype, odd_one, autocast, device):
    def loss(x, target, weight, positive):
        return F.binary_cross_entropy_with_logits(x, target, weight, reduction="none", pos_weight=positive)

    operands = [torch.rand(5, 9, device=device) for _ in range(4)]
    operands[odd_one] = operands[odd_one].to(dtype)
    x = operands[0].requires_grad_()
    with torch.autocast(device, torch.bfloat16, autocast):
        actual, expected = torch.compile(loss, backend="fusile", fullgraph=True)(*operands), loss(*operands)
    assert actual.dtype == expected.dtype
    # Eager rounds some of its steps to the narrower dtype.
    coarsest = max(dtype, torch.float32, key=lambda each: torch.finfo(each).eps)
    slack = 4 * torch.finfo(coarsest).eps
    torch.testing.assert_close(actual, expected, rtol=slack, atol=slack)
    gradients = (torch.autograd.grad(result, x, torch.ones_like(result)) for result in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=slack, atol=slack)


def test_code_may_rely_on_the_dtype_of_a_binary_loss(device):
    def function(x, target, weight):
        losses = F.binary_cross_entropy_with_logits(x, target, weight, reduction="none")
        return (losses @ weight.to(losses.dtype)).float()

    operands = (*torch.rand(2, 5, 9, device=device), torch.rand(9, device=device).double())
    compiled = torch.compile(function, backend="fusile", fullgraph=True)
    torch.testing.assert_close(compiled(*operands), function(*operands))


def test_a_batched_binary_loss_promotes_as_in_eager(device):
    loss = torch.vmap(F.binary_cross_entropy_with_logits)
    x, target = torch.randn(5, 9, device=device).double(), torch.rand(5, 9, device=device)
    torch.testing.assert_close(torch.compile(loss, backend="fusile", fullgraph=True)(x, target), loss(x, target))


def test_the_sum_of_a_lone_negative_zero_is_positive(device):
    check({"sum": lambda x: x.sum(1)}, torch.full((3, 1), -0.0, device=device))


@pytest.mark.parametrize("value", [0.7, 254.3, 123456.7])
def test_equal_values_have_no_spread(value, device):
    def function(x):
        return torch.nn.functional.layer_norm(x, (1000,), eps=1e-12), x.std(1), x[:, :7].var(1)

    for result in torch.compile(function, backend="fusile")(torch.full((3, 1000), value, device=device)):
        assert not result.any()
