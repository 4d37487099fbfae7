#!/usr/bin/env python3
"""Export models for the GPU, check them against eager, and time them beside `torch.compile` with `freeze`.

A model is exported with open sizes, from an example of other sizes than the workload's. `fusile run` checks it at yet
others, in a process without PyTorch, and `fusile time` times it there. Tokens are also timed at a length that the
example's kernels do not serve. Times are in ms: of a call among many that are queued, and of one that is waited for.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import device_lock
import fusile
from exported_models import as_numpy, with_open_sizes
from measure import agrees, medians, seconds
from workloads import AsModule, select

COMMAND = [sys.executable, "-c", "import sys, fusile._cli; sys.exit(fusile._cli.main())"]


def other_arguments(arguments):
    """Fewer and shorter rows, or for a step of decoding a later position."""
    if arguments[-1].dim() == 1:
        return torch.randn_like(arguments[0]), arguments[1] + 189
    return tuple(each[:3] if each.is_floating_point() else each[:3, :77].clone() for each in arguments)


def command(verb, path, arguments, *options):
    files = [path.with_name(f"{k}.npy") for k in range(len(arguments))]
    for file, argument in zip(files, arguments, strict=True):
        np.save(file, as_numpy(argument.cpu()))
    return subprocess.check_output([*COMMAND, verb, path, *files, *options], text=True)


def check_by_command(name, path, fn, arguments):
    command("run", path, arguments, "--output", path.parent)
    expected = fn(*arguments)
    found = torch.from_numpy(np.load(path.with_name("output.npy"))).to(expected)
    assert agrees([found], [expected], False), "the result of `fusile run` is wrong"
    error = (found - expected).float().norm() / expected.float().norm()
    print(f"{name} {[*arguments[0].shape]}: `fusile run` is within {error:.1e} of eager", flush=True)


def compare(name, sides, fn, arguments):
    expected = fn(*arguments)
    for side, run in sides.items():
        for _ in range(3):
            assert agrees([torch.from_dlpack(run(*arguments))], [expected], False), f"the result is wrong: {side}"
    calls = {side: lambda run=run: run(*arguments) for side, run in sides.items()}
    with device_lock.held():
        queued = medians(calls, "cuda", 9)
        alone = [[seconds(call, "cuda") for call in calls.values()] for _ in range(31)]
    for side, samples in zip(calls, zip(*alone, strict=True), strict=True):
        times = f"{1e3 * queued[side]:9.3f}{1e3 * statistics.median(samples):9.3f}"
        print(f"{name} {[*arguments[0].shape]}: {side:24}{times}", flush=True)


def measure(name, workload, path, is_static):
    torch.manual_seed(0)
    fn, arguments = workload("cuda")
    examples, dynamic = (arguments, None) if is_static else with_open_sizes(arguments)
    fusile.export(torch.export.export(AsModule(fn), tuple(examples), dynamic_shapes=dynamic), path)
    sides = {
        "compiled": torch.compile(fn, backend="fusile", dynamic=False, options={"freeze": True}),
        "exported": fusile.load(path),
        "exported, cuda_graphs": fusile.load(path, cuda_graphs=True),
    }
    compare(name, sides, fn, arguments)
    if not is_static:
        check_by_command(name, path, fn, other_arguments(arguments))
    with device_lock.held():
        print(f"{name} {[*arguments[0].shape]}: fusile time: {command('time', path, arguments)}", end="", flush=True)
    if dynamic and not arguments[0].is_floating_point():
        compare(name, sides, fn, tuple(each[:, :200].clone() for each in arguments))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["bert", "llama", "decode_one"], metavar="GLOB")
    parser.add_argument("--static", action="store_true", help="export for the workload's own sizes")
    parser.add_argument("--lock", help="a file by which several processes take the GPU in turns")
    options = parser.parse_args()
    if options.lock:
        device_lock.share(options.lock)
    for name, workload in (select("models", options.only) | select("language", options.only)).items():
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as folder:
            measure(name, workload, Path(folder) / "model.fusile", options.static)


if __name__ == "__main__":
    main()
