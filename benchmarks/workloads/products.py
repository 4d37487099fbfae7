"""Matrix products and convolutions with the work around them: where a model's time goes.

The format is that of kernels.py. Weights are a module's parameters, so a backend may freeze them. The
`row_*` workloads are bound by reading their weights, which are several times the caches; `fn.bytes` counts those.
"""

import torch
import torch.nn.functional as F
from torch import nn

from workloads.kernels import _dtype, _rand


def _pick(device, gpu, cpu):
    return gpu if device == "cuda" else cpu


def _module(device, build, *args, train=False):
    with torch.device(device):
        module = build().to(_dtype(device)).eval().requires_grad_(train)

    def fn(*values):
        return module(*values)

    fn.parameters = [p for p in module.parameters() if p.requires_grad]
    fn.bytes = sum(t.nbytes for t in (*module.parameters(), *module.buffers(), *args))
    return fn, args


def _on_gpu(workload):
    workload.device = "cuda"
    return workload


class Int8Linear(nn.Module):
    """Weight-only quantisation as people write it in plain PyTorch."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8))
        self.register_buffer("scale", (1 + torch.rand(outputs)) / (128 * inputs**0.5))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """Two weights in a byte, and a scale for each 128 of them."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("packed", torch.randint(0, 256, (outputs, inputs // 128, 64), dtype=torch.uint8))
        self.register_buffer("scale", (1 + torch.rand(outputs, inputs // 128, 1)) / (8 * inputs**0.5))

    def forward(self, x):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1).flatten(-2)
        return F.linear(x, ((codes.to(x.dtype) - 8) * self.scale).flatten(1))


def _plain(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class GatedBlock(nn.Module):
    def __init__(self, width, inner, linear=_plain):
        super().__init__()
        self.norm = nn.RMSNorm(width, 1e-5)
        self.gate, self.up, self.down = linear(width, inner), linear(width, inner), linear(inner, width)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def _gated_blocks(device, rows, linear):
    width, inner = _pick(device, (4096, 14336), (2048, 8192))

    def blocks():
        return nn.Sequential(*(GatedBlock(width, inner, linear) for _ in range(4)))

    return _module(device, blocks, _rand(device, rows, width))


# A few rows: decoding


def row_gated(device):
    return _gated_blocks(device, 1, _plain)


def row_gated_batch_8(device):
    return _gated_blocks(device, 8, _plain)


def row_gated_int8(device):
    return _gated_blocks(device, 1, Int8Linear)


def row_gated_int4(device):
    return _gated_blocks(device, 1, Int4Linear)


def row_gated_int4_batch_8(device):
    return _gated_blocks(device, 8, Int4Linear)


# Many rows


class EncoderMlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(width, 4 * width), nn.Linear(4 * width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.down(F.gelu(self.up(x))))


def tile_encoder_mlp(device):
    return _module(device, lambda: EncoderMlp(768), _rand(device, _pick(device, 16384, 256), 768))


def tile_narrow_mlp(device):
    return _module(device, lambda: EncoderMlp(96), _rand(device, _pick(device, 200704, 3136), 96))


def tile_gated(device):
    return _module(device, lambda: GatedBlock(1024, 2816), _rand(device, _pick(device, 16384, 256), 1024))


def tile_gated_train(device):
    x = _rand(device, _pick(device, 16384, 256), 1024).requires_grad_()
    return _module(device, lambda: GatedBlock(1024, 2816), x, train=True)


def tile_low_rank_adapter(device):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.a, self.b = _plain(2048, 2048), _plain(2048, 16), _plain(16, 2048)

        def forward(self, x):
            return self.base(x) + self.b(self.a(x)) * 2

    return _module(device, Adapted, _rand(device, _pick(device, 16384, 256), 2048))


def tile_nearest_centre(device):
    def fn(points, centres):
        return (centres.square().sum(1) - 2 * points @ centres.T).amin(1)

    return fn, (_rand(device, _pick(device, 2**18, 2**13), 64), _rand(device, 2048, 64))


def tile_vocabulary_loss_train(device):
    tokens, width, words = _pick(device, (8192, 1024, 128256), (512, 256, 32000))
    labels = torch.randint(words, (tokens,), device=device)
    x, weight = _rand(device, tokens, width), _rand(device, words, width) / width**0.5

    def fn(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight).float(), labels, reduction="sum").to(x.dtype)

    return fn, (x.requires_grad_(), weight.requires_grad_(), labels)


# Convolutions


def _conv_norm(inputs, outputs, size, groups=1):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def conv_bottleneck(device):

    def block():
        return Residual(*_conv_norm(256, 64, 1), nn.ReLU(), *_conv_norm(64, 64, 3), nn.ReLU(), *_conv_norm(64, 256, 1))

    return _module(device, block, _rand(device, _pick(device, 64, 1), 256, 56, 56))


def conv_inverted_residual(device):
    def block():
        depthwise = _conv_norm(192, 192, 3, groups=192)
        return Residual(*_conv_norm(32, 192, 1), nn.ReLU6(), *depthwise, nn.ReLU6(), *_conv_norm(192, 32, 1))

    return _module(device, block, _rand(device, _pick(device, 128, 2), 32, 56, 56))


def conv_causal_depthwise_train(device):
    """The short convolution in front of a state-space or linear-attention layer."""

    def fn(x, weight):
        y = F.conv1d(x.transpose(1, 2), weight, padding=3, groups=2048)[..., : x.shape[1]]
        return F.silu(y).transpose(1, 2).contiguous()

    x, weight = _rand(device, _pick(device, 16, 1), 2048, 2048), _rand(device, 2048, 1, 4)
    return fn, (x.requires_grad_(), weight.requires_grad_())
