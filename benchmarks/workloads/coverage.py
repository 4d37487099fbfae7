"""Control flow, complex numbers, routing and sampling. The format is that of kernels.py."""

import torch
import torch.nn.functional as F
from torch import _higher_order_ops as control

from workloads.kernels import _rand


def control_while_loop(device):
    def fn(x, weight):
        start = [x.new_zeros((), dtype=torch.int64), x]
        return control.while_loop(lambda turn, _: turn < 100, lambda turn, x: (turn + 1, (x @ weight).tanh()), start)[1]

    return fn, (_rand(device, 8, 128), _rand(device, 128, 128) / 16)


def control_scan(device):
    def fn(items, weight):
        def step(state, item):
            state = (state @ weight + item).tanh()
            return state, state * item.sigmoid()

        return control.scan(step, torch.zeros_like(items[0]), items)[1]

    return fn, (_rand(device, 256, 16, 128), _rand(device, 128, 128) / 16)


def control_associative_scan(device):
    def fn(decays, items):
        def combine(earlier, later):
            return earlier[0] * later[0], earlier[1] * later[0] + later[1]

        return control.associative_scan(combine, (decays.sigmoid(), items), 0)[1]

    return fn, (_rand(device, 1000, 1024), _rand(device, 1000, 1024))


def complex_rotary(device):
    def fn(x, turns):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)

    return fn, (_rand(device, 4, 512, 16, 128), torch.randn(512, 64, dtype=torch.complex64, device=device))


def complex_spectrum(device):
    def fn(x, phases):
        spectrum = torch.fft.rfft(x) * torch.polar(torch.ones_like(phases), phases)
        return torch.fft.irfft(spectrum / (1 + spectrum.abs()))

    return fn, (torch.randn(1024, 1024, device=device), torch.randn(513, device=device))


def _routing(device, tokens, experts, chosen):
    def fn(logits):
        weights, picks = logits.softmax(-1).topk(chosen)
        gates = torch.zeros_like(logits).scatter(1, picks, weights / weights.sum(-1, keepdim=True))
        return gates, F.one_hot(picks, experts).sum((0, 1))

    return fn, (torch.randn(tokens, experts, device=device),)


def routing_2_of_8(device):
    return _routing(device, 16384, 8, 2)


def routing_8_of_256(device):
    return _routing(device, 4096, 256, 8)


def routing_sort(device):
    return lambda x: x.sort(stable=True), (torch.randn(8192, 64, device=device),)


def sampling(device):
    def fn(logits):
        ordered, tokens = (logits / 0.8).topk(50)
        chances = ordered.softmax(-1)
        chances = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)
        return tokens.gather(1, torch.multinomial(chances, 1))

    fn.is_random = True
    return fn, (torch.randn(8, 49152, device=device),)
