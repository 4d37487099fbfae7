#!/usr/bin/env python3
"""Time generated float32 matrix products beside ATen's, on the CPU, in GFLOP/s.

Each call goes through enough different weights to have them come from memory, as in a model.
"""

import argparse
import statistics

import torch

from measure import level_the_cpu_field, medians

# Rows, depth and columns, and how the factors lie: "nt" is a linear layer, and "tn" the gradient of its weight.
SHAPES = [
    *((rows, 768, 3072, "nt") for rows in (1, 4, 32, 128, 1024)),
    *((rows, 768, 3072, "nn") for rows in (1, 4, 128, 1024)),
    (128, 3072, 768, "nt"),
    (128, 576, 192, "nt"),
    (3136, 96, 384, "nt"),
    (49, 3072, 768, "nt"),
    (256, 64, 3136, "nn"),
    (512, 2048, 49, "nn"),
    (768, 128, 3072, "tn"),
    (333, 517, 129, "nn"),
    (32, 32, 32, "nn"),
]


def rates(rows, depth, columns, layout):
    def matrix(height, width, order):
        return torch.randn(height, width) if order == "n" else torch.randn(width, height).T

    x = matrix(rows, depth, layout[0])
    count = max(1, min(2**25 // (depth * columns), 2**32 // (rows * depth * columns), 16))
    weights = [matrix(depth, columns, layout[1]) for _ in range(count)]
    torch.compiler.reset()
    calls = {}
    for matmul in ("generated", "aten"):
        run = torch.compile(lambda x, weights: [x @ w for w in weights], backend="fusile", options={"matmul": matmul})
        calls[matmul] = lambda run=run: run(x, weights)
    return [2e-9 * rows * depth * columns * count / seconds for seconds in medians(calls, "cpu", 5).values()]


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    level_the_cpu_field([])
    print(f"{'':24}{'generated':>10}{'ATen':>10}")
    ratios = []
    for shape in SHAPES:
        ours, theirs = rates(*shape)
        ratios.append(ours / theirs)
        print(f"{' '.join(map(str, shape)):24}{ours:10.1f}{theirs:10.1f}", flush=True)
    print(f"generated over ATen: {statistics.geometric_mean(ratios):.2f}x (worst {min(ratios):.2f}x)")


if __name__ == "__main__":
    main()
