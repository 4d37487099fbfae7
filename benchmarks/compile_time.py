#!/usr/bin/env python3
"""Check that Fusile's own compile time is close to linear in the graph.

    compile_time.py [--device cuda] [--only chain]

Each kind of graph is compiled at two sizes, one ten times the other. The time is the CPU time, over all threads, that
Fusile takes from the ATen graph to machine code; PyTorch's tracing is left out. If it grows more than 15 times, the
exit status is 1.
"""

import argparse
import gc
import os
import sys
import time

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fusile._frontend.import_fx import compile_graph
from fusile._options import Debug, Options
from fusile._pytorch.tracing import Role

MOST_GROWTH = 15


def chain(x, y, count):
    """`count` elementwise operators. No two constants are equal, so that no two kernels are."""
    for step in range(count // 4):
        x = ((x * y).abs() + step) - y
    return [x]


def outputs(x, y, count):
    """`count` outputs of the same inputs, every other one transposed."""
    return [(y.t() if output % 2 else x) + output for output in range(count)]


def diamonds(x, _, count):
    """`count` values that are each read through two views. Inlining them would double the work at every level."""
    for step in range(count):
        x = x.t() + x.view(32, 2, 64).flip(1).view(64, 64) * step
        x = x.contiguous()
    return [x]


def pieces(x, y, count):
    """A cat of `count` slices of many widths."""
    return [torch.cat([(y if piece % 2 else x)[:, piece % 31 :][:, : 1 + piece % 33] for piece in range(count)], dim=1)]


# Each with its smaller size, which is already more than one kernel can hold.
GRAPHS = {"chain": (chain, 1000), "outputs": (outputs, 200), "diamonds": (diamonds, 100), "pieces": (pieces, 500)}


def compile_seconds(function, count, device, repeats):
    inputs = [torch.empty(64, 64, device=device) for _ in range(2)]
    module = make_fx(lambda x, y: function(x, y, count), tracing_mode="fake")(*inputs)
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        compile_graph(module, Role(weights=()), Options(), Debug())
        times.append(time.process_time() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only", nargs="+", default=list(GRAPHS), choices=GRAPHS)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    options = parser.parse_args()

    os.environ["FUSILE_CACHE_MB"] = "0"
    compile_seconds(chain, 4, options.device, 1)  # pays for the back end's start-up
    growths = []
    print(f"{'graph':<10}{'size':>7}{'seconds':>9}{'size':>7}{'seconds':>9}{'growth':>8}")
    for name in options.only:
        function, count = GRAPHS[name]
        small, large = (
            compile_seconds(function, size, options.device, options.repeats) for size in (count, 10 * count)
        )
        growths.append(large / small)
        print(f"{name:<10}{count:>7}{small:>9.3f}{10 * count:>7}{large:>9.3f}{growths[-1]:>7.1f}x", flush=True)
    return 0 if max(growths) <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
