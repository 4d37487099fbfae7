#!/usr/bin/env python3
"""Time random reductions and stencils, over ranks, dimensions, layouts and dtypes, beside eager and the floor.

The floor is the time in which a copy moves as many bytes as the input and the result have.
"""

import argparse
import random

import torch
import torch.nn.functional as F

from measure import agrees, level_the_cpu_field, medians
from permutations import random_permutation


def random_reduction(dice, x):
    dims = sorted(dice.sample(range(x.dim()), dice.randint(1, x.dim() - 1)))
    name = dice.choice(["sum", "amax", "var", "logsumexp", "argmin", "softmax"])
    dims = dims[0] if name in ("argmin", "softmax") else dims
    return f"{name} {dims}", lambda x: getattr(x, name)(dims)


def random_stencil(dice, x):
    rank, channels = x.dim() - 2, x.size(1)
    taps, stride = dice.choice([2, 3, 3, 5][: 6 - rank]), dice.choice([1, 1, 2])
    name = dice.choice(["max_pool", "avg_pool", "conv"])
    operator, described = getattr(F, f"{name}{rank}d"), f"{name} {taps} by {stride}"
    if name != "conv":
        return described, lambda x: operator(x, taps, stride, taps // 2)
    filters = torch.randn(channels, 1, *[taps] * rank).to(x)
    return described, lambda x: operator(x, filters, None, stride, taps // 2, groups=channels)


def random_case(seed, device):
    dice = random.Random(seed)
    shape, order, dtype = random_permutation(seed, 2**26 if device == "cuda" else 2**22)
    x = torch.empty(shape, dtype=dtype, device=device).normal_()
    is_stencil = len(shape) in (3, 4) and min(shape[2:]) >= 5 and dice.random() < 0.6
    if dice.random() < 0.5:
        order = [0, *range(2, len(shape)), 1] if is_stencil else order
        x = torch.empty_permuted(shape, order, dtype=dtype, device=device).copy_(x)
    return *(random_stencil if is_stencil else random_reduction)(dice, x), x


def measure(function, x):
    """Fusile's time over the floor, and its speed-up over eager."""
    torch.compiler.reset()
    compiled, expected, target = torch.compile(function, backend="fusile"), function(x), torch.empty_like(x)
    assert agrees([compiled(x)], [expected], False), "the result is wrong"
    calls = {"copy": lambda: target.copy_(x), "fusile": lambda: compiled(x), "eager": lambda: function(x)}
    seconds = medians(calls, x.device.type, 3)
    floor = seconds["copy"] * (x.nbytes + expected.nbytes) / (2 * x.nbytes)
    return seconds["fusile"] / floor, seconds["eager"] / seconds["fusile"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    options = parser.parse_args()
    if options.device == "cpu":
        level_the_cpu_field([])

    print(f"{'seed':6}{'operator':22}{'shape':26}{'order':17}{'dtype':10}{'over floor':>11}{'speed-up':>10}")
    rows = []
    for seed in range(options.seed, options.seed + options.count):
        name, function, x = random_case(seed, options.device)
        rows.append(measure(function, x))
        layout = f"{list(x.shape)!s:26}{list(x.dim_order())!s:17}{str(x.dtype).removeprefix('torch.'):10}"
        print(f"{seed:<6}{name:22}{layout}{rows[-1][0]:11.2f}{rows[-1][1]:10.2f}", flush=True)
    near, slower = sum(ratio <= 1.5 for ratio, _ in rows), sum(speed < 1 for _, speed in rows)
    print(f"Of {len(rows)}, {near} are within 1.5 times the floor, and {slower} are slower than eager.")


if __name__ == "__main__":
    main()
