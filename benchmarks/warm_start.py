#!/usr/bin/env python3
"""Time a model's first call in two processes, one after the other, that share a cache.

Fusile's own share is the wall time from the ATen graph to machine code, tuning included. The rest is PyTorch's tracing
and the call itself.
"""

import argparse
import multiprocessing
import os
import tempfile
import time

import torch

from fusile._backend import Backend
from workloads import select


class Timed(Backend):
    seconds = 0.0

    def _adopt(self, module, function, seconds):
        self.seconds += seconds
        return function


def first_call(model, device, mode):
    """Its seconds, and Fusile's own."""
    backend = Timed()
    function, arguments = select("models", [model])[model](device)
    compiled = torch.compile(function, backend=backend, mode=mode)
    start = time.perf_counter()
    with torch.no_grad():
        compiled(*arguments)
    return time.perf_counter() - start, backend.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="llama", choices=select("models", ["*"]))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--mode", default="max-autotune")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as cache:
        os.environ["FUSILE_CACHE_DIR"] = cache
        for process in ("first", "second"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, own = pool.apply(first_call, (options.model, options.device, options.mode))
            print(f"{process:>6} process: {seconds:5.1f} s, of which Fusile's {own:5.2f} s ({own / seconds:.1%})")


if __name__ == "__main__":
    main()
