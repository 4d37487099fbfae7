#!/usr/bin/env python3
"""Time a model's first call in a new process, with empty caches and then with full ones, beside Inductor.

With --precompile, `caching_precompile` is on, and the first process ends with `save_cache_artifacts`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from workloads import select


def first_call(name, backend, device):
    # PyTorch cannot save the guards on transformers' decorated methods, and then saves nothing.
    portable = {"guard_filter_fn": torch.compiler.keep_portable_guards_unsafe}
    options = portable if torch._dynamo.config.caching_precompile else None
    fn, args = select("models", [name])[name](device)
    with torch.no_grad():
        expected = fn(*args)
        start = time.perf_counter()
        actual = torch.compile(fn, backend=backend, options=options)(*args).float().cpu()
        print(time.perf_counter() - start)
    assert torch.dist(actual, expected.float().cpu()) <= 0.05 * actual.norm()
    if torch._dynamo.config.caching_precompile:
        torch.compiler.save_cache_artifacts()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["bert", "llama"])
    parser.add_argument("--backends", nargs="+", default=["fusile", "inductor"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precompile", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return first_call(options.models[0], options.child, options.device)

    warm = {backend: [] for backend in options.backends}
    for name in options.models:
        for backend in options.backends:
            with tempfile.TemporaryDirectory() as folder:
                variables = {f"{tool}_CACHE_DIR": f"{folder}/{tool}" for tool in ("FUSILE", "TORCHINDUCTOR", "TRITON")}
                variables["TORCH_CACHING_PRECOMPILE"] = str(int(options.precompile))
                command = [sys.executable, __file__, name, "--child", backend, "--device", options.device]
                cold, *later = (float(subprocess.check_output(command, env=os.environ | variables)) for _ in range(4))
            warm[backend].append(statistics.median(later))
            print(f"{name:10}{backend:10} cold {cold:6.2f} s, warm {warm[backend][-1]:6.2f} s", flush=True)
    ours, *peers = options.backends
    for peer in peers:
        ratio = statistics.geometric_mean(warm[peer]) / statistics.geometric_mean(warm[ours])
        print(f"warm, {ours} starts {ratio:.2f}x as soon as {peer}")


if __name__ == "__main__":
    main()
