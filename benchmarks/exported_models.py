#!/usr/bin/env python3
"""Export models for the CPU, check them against eager, and time them beside `torch.compile` with `freeze`.

Each is exported twice: for the workload's own sizes, and with open sizes from an example of others. The second file is
checked by `fusile run`, so in a process without PyTorch.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fusile
from measure import agrees, level_the_cpu_field, seconds
from workloads import AsModule, select


def with_open_sizes(arguments):
    """Tokens get another batch and length, and images another batch. A step of decoding takes up to four tokens."""
    if arguments[-1].dim() == 1:
        x, position = arguments
        tokens = torch.export.Dim("tokens", max=4)
        return [torch.cat([x, x], 1), torch.cat([position, position + 1])], [({1: tokens}, {0: tokens})]
    examples = [torch.cat([each, each]) for each in arguments]
    examples = [each if each.is_floating_point() else each[:, : each.size(1) * 3 // 4].clone() for each in examples]
    dims = [[0] if each.is_floating_point() else [0, 1] for each in examples]
    return examples, [tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in dims)]


def as_numpy(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def run_by_command(path, arguments):
    files = [path.with_name(f"{k}.npy") for k in range(len(arguments))]
    for file, argument in zip(files, arguments, strict=True):
        np.save(file, as_numpy(argument))
    command = [Path(sys.executable).with_name("fusile"), "run", path, *files, "--output", path.parent]
    subprocess.check_output(command)
    return torch.from_numpy(np.load(path.with_name("output.npy")))


def measure(workload, folder):
    torch.manual_seed(0)
    fn, arguments = workload("cpu")
    start = time.perf_counter()
    fusile.export(torch.export.export(AsModule(fn), arguments), folder / "static.fusile")
    export_seconds = time.perf_counter() - start
    examples, dynamic = with_open_sizes(arguments)
    fusile.export(torch.export.export(AsModule(fn), tuple(examples), dynamic_shapes=dynamic), folder / "open.fusile")
    sides = {"compiled": torch.compile(fn, backend="fusile", options={"freeze": True})}
    sides |= {kind: fusile.load(folder / f"{kind}.fusile") for kind in ("static", "open")}

    expected = fn(*arguments)
    results = [torch.from_dlpack(run(*arguments)) for run in sides.values()]
    results.append(run_by_command(folder / "open.fusile", arguments).to(expected.dtype))
    assert all(agrees([each], [expected], False) for each in results), "a result is wrong"
    samples = {side: [] for side in sides}
    for _ in range(9):
        for side, run in sides.items():
            # Each has spinning threads of its own.
            time.sleep(0.05)
            run(*arguments)
            samples[side].append(seconds(lambda run=run: run(*arguments), "cpu", 2))
    return [*map(statistics.median, samples.values())], export_seconds, (folder / "open.fusile").stat().st_size


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB")
    globs = parser.parse_args().only
    level_the_cpu_field([])
    workloads = select("models", globs) | select("pretrained", globs) | select("language", globs)
    print(f"{'':22}{'compiled, ms':>14}{'static':>9}{'open':>9}{'export, s':>11}{'MB':>7}")
    ratios = []
    for name, workload in workloads.items():
        if "train" in name.split("_"):
            continue
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as folder:
            times, export_seconds, size = measure(workload, Path(folder))
        compiled, static, opened = (1e3 * each for each in times)
        print(f"{name:22}{compiled:14.2f}{static:9.2f}{opened:9.2f}{export_seconds:11.1f}{size / 1e6:7.0f}", flush=True)
        ratios.append((compiled / static, compiled / opened))
    for kind, found in zip(("static", "open"), zip(*ratios, strict=True), strict=True):
        print(f"speed-up with {kind} sizes: {statistics.geometric_mean(found):.2f}, and {min(found):.2f} at worst")


if __name__ == "__main__":
    main()
