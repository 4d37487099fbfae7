#!/usr/bin/env python3
"""Compile small random configurations of transformers' architectures, and compare each with eager.

The results and the gradients of all parameters must match. A model that fails is tried under `aot_eager` too, and is
only held against Fusile if that works. The exit status is then 1. It prints the table of docs/reference/models.md.
"""

import argparse
import concurrent.futures
import fnmatch
import functools
import multiprocessing
import re
import sys
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

from fusile._backend import Backend
from workloads.small_models import FAMILIES, build

TOLERANCE = 2e-4
# Fusile generates these, but leaves them to the library where that is as fast, as it is at small sizes.
CHOSEN = re.compile(r"(add|b|badd)?b?mm|convolution|_scaled_dot_product_\w+")


class Listing(Backend):
    def __init__(self):
        super().__init__()
        self.graphs, self.fallbacks = 0, set()

    def __call__(self, *arguments, **keywords):
        self.graphs += 1
        return super().__call__(*arguments, **keywords)

    def _adopt(self, module, function, seconds):
        self.fallbacks.update(step["ops"][0] for step in function.steps if step["reason"])
        return function


def step(run, model, inputs):
    """The results, and the gradients of a random sum of them."""
    results = [x for x in tree_leaves(dict(run(**inputs))) if isinstance(x, torch.Tensor) and x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(each.shape, generator=generator).to(each) for each in results]
    parameters = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(results, parameters, weights, allow_unused=True, materialize_grads=True)
    return [each.detach() for each in results], gradients


def error_of(backend, model, inputs, expected):
    """Of any tensor, as a share of its size. A gradient that nearly cancels is held to the size of a typical one."""
    torch.compiler.reset()
    actual = step(torch.compile(model, backend=backend), model, inputs)
    errors = []
    for ours, theirs in zip(actual, expected, strict=True):
        typical = torch.stack([each.norm() for each in theirs]).mean()
        errors += [(x - y).norm() / (y.norm() + typical / 10) for x, y in zip(ours, theirs, strict=True)]
    return torch.stack(errors).max().item()


def check(name, device="cpu", seed=0):
    """Gives a verdict, the number of graphs, and the operators that fall back."""
    model, inputs = build(name, device, seed)
    expected, listing = step(model, model, inputs), Listing()

    def failure_of(backend):
        try:
            error = error_of(backend, model, inputs, expected)
        except Exception as exception:
            return repr(exception)[:300]
        return None if error <= TOLERANCE else f"off by {error:.2g}"

    failure = failure_of(listing)
    names = {name.removeprefix("aten.").rpartition(".")[0] for name in listing.fallbacks}
    verdict = (
        "matches" if not failure else "fails under aot_eager too" if failure_of("aot_eager") else f"FAILS: {failure}"
    )
    return verdict, listing.graphs, sorted(name for name in names if not CHOSEN.fullmatch(name))


def quietly(jobs):
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, torch.get_num_threads() // jobs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    families = {name: family for family, names in FAMILIES.items() for name in names}
    names = [name for name in families if any(fnmatch.fnmatch(name, glob) for glob in options.only)]
    if not names:
        parser.error(f"no architecture matches {' '.join(options.only)}")

    print("| Architecture | Family | Result | Graphs | Fallbacks |\n|---|---|---|---|---|")
    counts, failures = Counter(), 0
    one = functools.partial(check, device=options.device, seed=options.seed)
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, spawn, quietly, (options.jobs,)) as pool:
        for name, (verdict, graphs, fallbacks) in zip(names, pool.map(one, names), strict=True):
            listed = ", ".join(f"`{each}`" for each in fallbacks)
            print(f"| `{name}` | {families[name]} | {verdict} | {graphs} | {listed} |", flush=True)
            counts.update(fallbacks)
            failures += verdict.startswith("FAILS")
    print(f"\n{len(names)} architectures, {failures} failures. Fallbacks: {dict(counts.most_common())}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
