"""Reductions, stores and stencils whose shapes suit a GPU's threads badly. The format is that of kernels.py."""

import torch
import torch.nn.functional as F

from workloads.kernels import _rand, _rows


def _middle(device, name, outer, *others, dtype=None):
    return (lambda x: getattr(x, name)(1)), (_rand(device, _rows(device, outer), *others, dtype=dtype),)


def middle_argmin(device):
    return _middle(device, "argmin", 128, 1024, 1024)


def middle_argmin_odd(device):
    return _middle(device, "argmin", 128, 4096, 255, dtype=torch.float32)


def middle_sum(device):
    return _middle(device, "sum", 128, 1024, 1024)


def middle_sum_odd(device):
    return _middle(device, "sum", 128, 4096, 255, dtype=torch.float32)


def middle_sum_narrow(device):
    return _middle(device, "sum", 8192, 512, 24)


def short_rows_softmax(device):
    return (lambda x: x.softmax(-1)), (_rand(device, _rows(device, 2**24), 5),)


def short_rows_norm(device):
    return (lambda x: F.layer_norm(x, [12])), (_rand(device, _rows(device, 2**23), 12),)


def short_rows_sum(device):
    return (lambda x: x.sum(-1)), (_rand(device, _rows(device, 2**25), 3, dtype=torch.float32),)


def _two_layouts(device, rows, columns):
    def fn(x):
        y = x.relu()
        return y, y.t().contiguous()

    return fn, (_rand(device, _rows(device, rows), columns),)


def two_layouts(device):
    return _two_layouts(device, 8192, 8192)


def two_layouts_odd(device):
    return _two_layouts(device, 8191, 9001)


def _distances(device, points, width):
    x, y = _rand(device, _rows(device, points), width), _rand(device, points, width)
    return (lambda x, y: (x[:, None] - y).square().sum(-1).sqrt()), (x, y)


def distances_in_3(device):
    return _distances(device, 8192, 3)


def distances_in_64(device):
    return _distances(device, 4096, 64)


def _norm_backward(device, width):
    def fn(gradient, x, weight, mean, scale):
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(gradient, x, weight.shape, mean, scale, weight, weight, [True, True, True])

    n = _rows(device, 2**26 // width)
    statistics = [_rand(device, n, 1, dtype=torch.float32) for _ in range(2)]
    return fn, (_rand(device, n, width), _rand(device, n, width), _rand(device, width), *statistics)


def norm_backward_20480(device):
    return _norm_backward(device, 20480)


def norm_backward_65536(device):
    return _norm_backward(device, 65536)


def _image(device, trains):
    return _rand(device, _rows(device, 256), 128, 56, 56).requires_grad_(trains)


def _depthwise(device, trains):
    filters = _rand(device, 128, 1, 3, 3).requires_grad_(trains)
    return (lambda x, w: F.conv2d(x, w, padding=1, groups=128)), (_image(device, trains), filters)


def depthwise(device):
    return _depthwise(device, False)


def depthwise_train(device):
    return _depthwise(device, True)


def max_pool(device):
    return (lambda x: F.max_pool2d(x, 3, 2, 1)), (_image(device, False),)


def max_pool_train(device):
    return (lambda x: F.max_pool2d(x, 3, 2, 1)), (_image(device, True),)


def average_pool_train(device):
    return (lambda x: F.avg_pool2d(x, 3, 1, 1)), (_image(device, True),)
