#!/usr/bin/env python3
"""Time random large permutations, each as a share of the rate of a plain copy of the same tensor.

A permutation has two to five dimensions of any length from 2 up, in float32 or bfloat16. Half of the lengths above 8
are rounded to a multiple of 8, as those of models mostly are.
"""

import argparse
import math
import random
import statistics

import torch

from measure import level_the_cpu_field, medians


def random_permutation(seed, elements):
    dice = random.Random(seed)
    rank = dice.randint(2, 5)
    weights = [dice.uniform(0.1, 1) for _ in range(rank)]
    shape = [max(2, round(elements ** (weight / sum(weights)))) for weight in weights]
    shape = [8 * round(size / 8) if size > 8 and dice.random() < 0.5 else size for size in shape]
    while (order := dice.sample(range(rank), rank)) == sorted(order):
        pass
    return shape, order, dice.choice([torch.float32, torch.bfloat16])


def shares_of_copy(shape, order, dtype, backends, device):
    x = torch.empty(shape, dtype=dtype, device=device).uniform_()
    target = torch.empty_like(x)
    calls = {"copy": lambda: target.copy_(x), "negate": lambda: torch.neg(x, out=target)}

    def permute(x):
        return x.permute(order).contiguous()

    torch.compiler.reset()
    for backend in backends:
        function = permute if backend == "eager" else torch.compile(permute, backend=backend, dynamic=False)
        assert torch.equal(function(x), permute(x)), f"{backend} is wrong"
        calls[backend] = lambda function=function: function(x)
    seconds = medians(calls, device, 3)
    return [min(seconds["copy"], seconds["negate"]) / seconds[backend] for backend in backends]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["fusile", "eager"], metavar="BACKEND")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the first permutation")
    options = parser.parse_args()
    if options.device == "cpu":
        level_the_cpu_field(options.backends)

    print(f"{'shape':32}{'order':18}{'dtype':10}{'MB':>6}" + "".join(f"{name:>10}" for name in options.backends))
    rows = []
    for seed in range(options.seed, options.seed + options.count):
        shape, order, dtype = random_permutation(seed, 2**27 if options.device == "cuda" else 2**23)
        rows.append(shares_of_copy(shape, order, dtype, options.backends, options.device))
        megabytes = math.prod(shape) * dtype.itemsize / 1e6
        described = f"{shape!s:32}{order!s:18}{str(dtype).removeprefix('torch.'):10}{megabytes:6.0f}"
        print(described + "".join(f"{share:10.0%}" for share in rows[-1]), flush=True)
    for name, summary in {"median": statistics.median, "worst": min}.items():
        print(f"{name:66}" + "".join(f"{summary(column):10.0%}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
