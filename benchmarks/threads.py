#!/usr/bin/env python3
"""Time CPU kernels on one thread and on several, from 100 to 10^8 elements. Each cell is the gain from the threads."""

import argparse
import statistics

import torch

from measure import level_the_cpu_field, seconds

FUNCTIONS = {
    "compute-bound": lambda x: x.sin().exp().cos().tanh().erf().sigmoid(),
    "add": lambda x: x + 1,
    "sum": lambda x: x.sum(),
    "softmax": lambda x: x.view(-1, 100).softmax(1),
    "columns": lambda x: x.view(-1, 100).sum(0),
}
SIZES = [100, 1000, 10**4, 3 * 10**4, 10**5, 3 * 10**5, 10**6, 10**7, 10**8]


def gain(function, size, threads, rounds):
    x = torch.randn(size)
    calls = {}
    for count in (1, threads):
        # Dynamo guards on the number of threads, so each has its own compilation of the same kernel.
        torch.set_num_threads(count)
        calls[count] = lambda run=torch.compile(function, backend="fusile", dynamic=False): run(x)  # noqa: B008
        seconds(calls[count], "cpu", 3)
    repeats = max(1, int(0.005 / seconds(calls[threads], "cpu")))
    ratios = []
    for _ in range(rounds):
        times = []
        for count, call in calls.items():
            torch.set_num_threads(count)
            call()
            times.append(seconds(call, "cpu", repeats))
        ratios.append(times[0] / times[1])
    torch.compiler.reset()
    return statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2, choices=range(2, 257), metavar="COUNT")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    level_the_cpu_field([])
    print(f"{'elements':>12}" + "".join(f"{name:>15}" for name in FUNCTIONS))
    for size in SIZES:
        gains = [gain(function, size, options.threads, options.rounds) for function in FUNCTIONS.values()]
        print(f"{size:12,}" + "".join(f"{value:15.2f}" for value in gains), flush=True)


if __name__ == "__main__":
    main()
