"""The operators of backward graphs, as autograd calls them."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import compare, random
from watched import Watched, library_calls

# `x` has sizes (4, 6, c), `w` and `b` have 6 elements, and `at` has 4 positions below 6.
VIEWS = {
    "slice": lambda x, w, b, at: x[1:, -4:-1, 1::3] * w[2],
    "diagonal": lambda x, w, b, at: x.diagonal(-1, 2, 1).exp(),
    "unfold": lambda x, w, b, at: x.unfold(2, 3, 2).exp(),
}
ACTIVATIONS = {
    function.__name__: lambda x, w, b, at, function=function: function(3 * x)
    for function in [
        *(torch.tanh, torch.sigmoid, F.relu, F.gelu, F.silu, F.mish, F.hardsigmoid, F.hardswish, F.logsigmoid),
        *(F.hardtanh, F.hardshrink, F.softshrink, F.leaky_relu, F.elu, F.selu, F.softplus),
    ]
} | {
    "tanh gelu": lambda x, w, b, at: F.gelu(x, approximate="tanh"),
    "elu from its result": lambda x, w, b, at: F.elu_(x * 2, 0.5),
    "prelu": lambda x, w, b, at: F.prelu(x, w),
    "glu": lambda x, w, b, at: F.glu(x, 1),
}
NORMS = {
    "softmax": lambda x, w, b, at: x.softmax(1) + x.log_softmax(-1),
    "layer": lambda x, w, b, at: F.layer_norm(x.mT, [6], w, b),
    "layer without weights": lambda x, w, b, at: F.layer_norm(x, x.shape[1:]),
    "layer of a constant": lambda x, w, b, at: F.layer_norm(x.mT.detach(), [6], None, b),
    "rms": lambda x, w, b, at: F.rms_norm(x.mT, [6], w),
    "weight": lambda x, w, b, at: torch._weight_norm(x, w[:4, None, None]) + torch._weight_norm(x, x[:1, :1] + 2, 2),
    "group": lambda x, w, b, at: F.group_norm(x, 2, w, b) + F.group_norm(x, 3),
    "batch": lambda x, w, b, at: F.batch_norm(x, None, None, w, b, training=True),
    "frozen batch": lambda x, w, b, at: F.batch_norm(x, b.detach(), w.detach().exp(), w, b),
}
LOSSES = {
    "embedding": lambda x, w, b, at: F.embedding(at, x[0]) + F.embedding(at, x[1], 5, scale_grad_by_freq=True),
    "cross entropy": lambda x, w, b, at: F.cross_entropy(x[..., 0], at, w.detach().exp(), ignore_index=0),
    "one sample": lambda x, w, b, at: F.nll_loss(w, at[0], reduction="sum"),
    "pixels": lambda x, w, b, at: F.nll_loss(x, at[:, None].expand(-1, x.shape[2]), reduction="none"),
    "errors": lambda x, w, b, at: F.mse_loss(w, b) + F.huber_loss(w, b, "none", 0.5) + F.smooth_l1_loss(w, b, beta=2),
}
POOLING = {
    "maximum": lambda x, w, b, at: F.max_pool2d(x, 3, 2, 1) + F.max_pool2d(x.mT, 3, 2, 1).mT,
    "dilated maximum": lambda x, w, b, at: F.max_pool2d(x, (2, 3), (1, 4), 0, 2, ceil_mode=True),
    "3d maximum": lambda x, w, b, at: F.max_pool3d(x[None], 2, padding=1),
    "average": lambda x, w, b, at: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "sparse average": lambda x, w, b, at: F.avg_pool1d(x, 2, 5, 1, ceil_mode=True),
    "large average": lambda x, w, b, at: F.avg_pool2d(x, (6, 7), 1, 2, divisor_override=5),
    "3d average": lambda x, w, b, at: F.avg_pool3d(x[None], 2, 1, 1),
    "adaptive maximum": lambda x, w, b, at: F.adaptive_max_pool2d(x, (4, 25)),
    "adaptive average": lambda x, w, b, at: (
        F.adaptive_avg_pool2d(x, (4, 25)) + F.adaptive_avg_pool3d(x[None], (1, 4, 1))[0]
    ),
}


def gradients(results, leaves):
    """Zeros stand for the gradients of the leaves that a result does not depend on."""
    upstream = [random(*result.shape, device=result.device) for result in results]
    return torch.autograd.grad(results, leaves, upstream, materialize_grads=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "cases", [VIEWS, ACTIVATIONS, NORMS, LOSSES, POOLING], ids=["views", "activations", "norms", "losses", "pooling"]
)
def test_gradients_are_generated(device, cases, dynamic):
    def function(leaves, at):
        return [case(*own, at) for case, own in zip(cases.values(), leaves, strict=True)]

    x, (w, b) = random(4, 6, 19, device=device), random(2, 6, device=device)
    leaves = [[tensor.clone().requires_grad_() for tensor in (x, w, b)] for _ in cases]
    at = torch.tensor([2, 0, 5, 2], device=device)
    graphs = []
    compiled = torch.compile(function, backend=Watched(graphs.append), fullgraph=True, dynamic=dynamic)

    def by_case(results):
        flat = gradients(results, [leaf for own in leaves for leaf in own])
        return [flat[start : start + 3] for start in range(0, len(flat), 3)]

    def assert_close(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5)

    compare(cases, by_case(compiled(leaves, at)), by_case(function(leaves, at)), assert_close)
    assert [library_calls(graph) for graph in graphs] == [[], []]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_value_of_index_fill_has_the_gradient_of_each_slice_once(dynamic, device):
    compiled = torch.compile(lambda x, at, value: x.index_fill(1, at, value), backend="fusile", dynamic=dynamic)
    x, value = torch.zeros(5, 7, device=device), torch.tensor(1.0, device=device, requires_grad=True)
    for at, slices in (([0, 2, 3], 3), ([4, 1, 4], 2), ([6, 6, 6], 1)):
        filled = compiled(x, torch.tensor(at, device=device), value)
        assert torch.autograd.grad(filled.sum(), value)[0] == 5 * slices
