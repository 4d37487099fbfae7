"""Workloads on which the cost model or a schedule heuristic is wrong, for tuning to put right.

Each takes a device and returns `(fn, args)`, as in `kernels`.
"""

import torch.nn.functional as F

from workloads.awkward import _norm_backward
from workloads.kernels import _rand, _rows


def short_rows_softmax(device):
    return (lambda x: x.softmax(-1)), (_rand(device, _rows(device, 2**22), 5),)


def long_dependent_chain(device):
    def fn(x):
        for _ in range(6):
            x = (x * 1.1).tanh()
        return x

    return fn, (_rand(device, _rows(device, 4096), 1024),)


def sum_of_a_transposed_product(device):
    n = 8192 if device == "cuda" else 2048
    return (lambda x, y: (x * y.t()).sum(1)), (_rand(device, n, n), _rand(device, n, n))


def softmax_of_a_transpose(device):
    n = 8192 if device == "cuda" else 2048
    return (lambda x: x.t().softmax(1)), (_rand(device, n, n),)


def stencil_of_an_activation(device):
    def fn(x):
        y = F.gelu(x)
        return y[:, :-2] + y[:, 1:-1] + y[:, 2:]

    return fn, (_rand(device, _rows(device, 16384), 1024),)


def pairwise_distances(device):
    n = 8192 if device == "cuda" else 1024
    return (lambda x, y: (x[:, None] - y).square().sum(-1)), (_rand(device, n, 3), _rand(device, n, 3))


def pooled_activation(device):
    return (lambda x: F.max_pool2d(F.silu(x), 3, 2, 1)), (_rand(device, _rows(device, 64), 64, 112, 112),)


def averaged_activation(device):
    return (lambda x: F.avg_pool2d(x.tanh(), 3, 1, 1)), (_rand(device, _rows(device, 64), 64, 112, 112),)


def backward_of_a_very_wide_norm(device):
    return _norm_backward(device, 65536)
