#!/usr/bin/env python3
"""Time softmax, RMS norm and its backward over rows of 8 to 262,144 elements, as shares of a copy's rate.

Every case has about the same number of elements. A share is the least traffic over the time, over the copy rate.
"""

import argparse
import statistics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from measure import compiled, copy_rate, level_the_cpu_field, medians

WIDTHS = [8, 17, 64, 255, 1024, 4099, 16384, 50257, 262144]


def softmax(x, weight, gradient):
    return x.softmax(-1)


def rms_norm(x, weight, gradient):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def rms_norm_backward(x, weight, gradient):
    """Spelled out, so that autograd's own overhead is not timed."""
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    normal, weighted = x * scale, gradient.float() * weight
    to_x = scale * (weighted - normal * (weighted * normal).mean(-1, keepdim=True))
    return to_x.to(x.dtype), (gradient * normal).sum(0).to(x.dtype)


TENSORS_MOVED = {softmax: 2, rms_norm: 2, rms_norm_backward: 3}


def shares_of_copy(function, width, backends, device, rate):
    elements, dtype = (2**27, torch.bfloat16) if device == "cuda" else (2**23, torch.float32)
    x, gradient = torch.randn(2, elements // width, width, dtype=dtype, device=device)
    arguments = x.clone(), torch.randn(width, dtype=dtype, device=device), gradient.clone()
    torch.compiler.reset()
    calls = {backend: lambda run=compiled(function, backend): run(*arguments) for backend in backends}  # noqa: B008
    return [TENSORS_MOVED[function] * x.nbytes / seconds / rate for seconds in medians(calls, device, 5).values()]


def plot(shares, backends, path):
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(shares), sharey=True)
    for panel, (name, by_width) in zip(panels, shares.items(), strict=True):
        panel.semilogx(by_width.keys(), by_width.values(), "o-", base=2, label=backends)
        panel.set(title=name, xlabel="width")
        panel.grid(alpha=0.3)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("share of the copy rate")
    panels[0].yaxis.set_major_formatter("{x:.0%}")
    panels[-1].legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["fusile", "inductor", "eager"], metavar="BACKEND")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS, metavar="WIDTH")
    parser.add_argument("--plot", metavar="IMAGE", help="also draw the results, in the format of this file's suffix")
    options = parser.parse_args()
    if options.device == "cpu":
        level_the_cpu_field(options.backends)

    rate = statistics.median(copy_rate(options.device) for _ in range(5))
    print(f"copy {rate / 1e9:.0f} GB/s")
    print(f"{'':20}{'width':>8}" + "".join(f"{name:>10}" for name in options.backends))
    shares = {function.__name__: {} for function in TENSORS_MOVED}
    for function in TENSORS_MOVED:
        for width in options.widths:
            row = shares[function.__name__][width] = shares_of_copy(
                function, width, options.backends, options.device, rate
            )
            print(f"{function.__name__:20}{width:8}" + "".join(f"{share:10.0%}" for share in row), flush=True)
    columns = zip(*(row for by_width in shares.values() for row in by_width.values()), strict=True)
    print(f"{'median':28}" + "".join(f"{statistics.median(column):10.0%}" for column in columns))
    if options.plot:
        plot(shares, options.backends, options.plot)


if __name__ == "__main__":
    main()
