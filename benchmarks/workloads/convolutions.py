"""One convolution of the caller's image, and what follows it. The format is that of kernels.py."""

from torch import nn

from workloads.kernels import _rand
from workloads.products import _module, _pick


def _layers(device, sizes, *build):
    batch, *others = sizes
    image = _rand(device, _pick(device, batch, 1), *others)
    return _module(device, lambda: nn.Sequential(*(each() for each in build)), image)


def activation_2d(device):
    return _layers(device, (64, 32, 96, 96), lambda: nn.Conv2d(32, 64, 3), nn.Mish)


def norm_2d(device):
    return _layers(device, (32, 64, 64, 64), lambda: nn.Conv2d(64, 128, 3, padding=1), lambda: nn.GroupNorm(8, 128))


def pool_2d(device):
    return _layers(device, (64, 16, 128, 128), lambda: nn.Conv2d(16, 64, 3), nn.Tanh, lambda: nn.MaxPool2d(2))


def softmax_2d(device):
    return _layers(device, (32, 64, 64, 64), lambda: nn.Conv2d(64, 96, 5), lambda: nn.Softmax(1))


def transposed_2d(device):
    return _layers(device, (32, 64, 64, 64), lambda: nn.ConvTranspose2d(64, 64, 4, 2, 1), nn.GELU)


def activation_3d(device):
    return _layers(device, (16, 16, 16, 64, 64), lambda: nn.Conv3d(16, 32, 3), nn.LeakyReLU)


def pool_3d(device):
    return _layers(device, (16, 32, 16, 48, 48), lambda: nn.Conv3d(32, 64, 3, padding=1), lambda: nn.AvgPool3d(2))


def transposed_3d(device):
    return _layers(device, (16, 32, 16, 24, 24), lambda: nn.ConvTranspose3d(32, 32, 3, 2, 1), lambda: nn.Softmax(1))
