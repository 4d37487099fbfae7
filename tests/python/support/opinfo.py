"""Holds Fusile to eager on PyTorch's OpInfo database, on the CPU.

Importing the database freezes PyTorch's backend flags, so this is a program of its own and no test imports it.
"""

import argparse
import collections
import concurrent.futures
import copy
import fnmatch
import json
import multiprocessing
import os
import pathlib
import random
import signal
import sys
import warnings

# Importing the database would start CUDA, after which a forked child cannot trace.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import torch._dynamo
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

from against_eager import assert_close
from watched import Watched, library_calls

ENTRIES = {entry.full_name: entry for entry in database.op_db}
MODES = {
    "float32": torch.float32,
    "permuted": torch.float32,
    "bfloat16": torch.bfloat16,
    "int64": torch.int64,
    "bool": torch.bool,
    "gradients": torch.float32,
    "permuted gradients": torch.float32,
    "errors": None,
}
SAMPLES_PER_ENTRY = 5
SECONDS_PER_ENTRY = 300
# An entry has the first of these that any of its samples has. "excused" means that `aot_eager` fails there too.
VERDICTS = ["wrong", "right", "excused", "no sample"]


def map_tensors(function, tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: function(x) if x.layout == torch.strided else x, tree)


def permuted(x):
    """The same values, channels-last from four dimensions on, and otherwise with the dimensions in reverse order."""
    order = [0, *range(2, x.dim()), 1] if x.dim() >= 4 else list(reversed(range(x.dim())))
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x.detach()).requires_grad_(x.requires_grad)


def can_be_permuted(sample):
    return any(sum(size > 1 for size in x.shape) > 1 for x in tensors_in(sample))


def choose_samples(entry, mode):
    """Some (args, kwargs) that eager accepts."""
    torch.manual_seed(0)
    differentiates = mode.endswith("gradients")
    samples = [
        ((s.input, *s.args), s.kwargs) for s in entry.sample_inputs("cpu", MODES[mode], requires_grad=differentiates)
    ]
    if differentiates:
        samples = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), samples)
    random.Random(f"{entry.full_name} {mode}").shuffle(samples)
    if mode.startswith("permuted"):
        samples = (map_tensors(permuted, sample) for sample in samples if can_be_permuted(sample))
    chosen = []
    for sample in samples:
        if not isinstance(attempt(run_eagerly, entry, [sample]), Exception):
            chosen.append(sample)
        if len(chosen) == SAMPLES_PER_ENTRY:
            break
    return chosen


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def gradients(result, sample):
    """Zeros stand for none, which is what a compiled graph gives for an input that only other results depend on."""
    leaves, outputs = ([x for x in tensors_in(tree) if x.requires_grad] for tree in (sample, result))
    if not (leaves and outputs):
        return []
    upstream = [torch.empty_like(x).copy_(torch.linspace(-1, 2, x.numel()).view(x.shape)) for x in outputs]
    return torch.autograd.grad(outputs, leaves, upstream, retain_graph=True, materialize_grads=True)


def observe(entry, samples, run):
    """For each sample, its results, its arguments after the call, and their gradients.

    `run` calls a function of all samples."""
    op, samples, results = entry.op, map_tensors(copy.deepcopy, samples), []

    def call_each(samples):
        for args, kwargs in samples:
            results.append(op(*args, **kwargs))

    torch.manual_seed(0)
    run(call_each, samples)
    return [
        [*pytree.tree_leaves(result), *tensors_in(sample), *gradients(result, sample)]
        for result, sample in zip(results, samples, strict=True)
    ]


def run_eagerly(entry, samples):
    return observe(entry, samples, lambda function, samples: function(samples))


def run_compiled(entry, samples, **options):
    torch.compiler.reset()
    options = {"fullgraph": True, "dynamic": False, **options}
    return observe(entry, samples, lambda function, samples: torch.compile(function, **options)(samples))


def run_aot_eager(entry, samples):
    return run_compiled(entry, samples, backend="aot_eager")


def run_fusile(entry, samples, fallbacks):
    backend = Watched(lambda graph: fallbacks.update(library_calls(graph)))
    return run_compiled(entry, samples, backend=backend, options={"eager_random": True})


def strides_of(x):
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.numel() == 0:
        return None
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def in_float64(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def is_about_as_accurate(entry, sample, position, actual, expected):
    """Whether the result at `position` is as near to its value in float64 as eager's is.

    Either each element that misses the tolerance is nearer than eager's, or the largest error is at most twice eager's.
    """
    if not actual.is_floating_point() or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    exact = run_eagerly(entry, [map_tensors(in_float64, sample)])[0][position]
    ours, eagers = (actual - exact).abs(), (expected - exact).abs()
    if attempt(assert_close, actual, torch.where(ours < eagers, actual, expected)) is None:
        return True
    differs = ~torch.isclose(actual, expected, rtol=0, atol=0, equal_nan=True)
    return bool(ours[differs].max() <= 2 * eagers[differs].max())


def compare(entry, sample, actual, expected):
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert strides_of(ours) == strides_of(theirs), f"{position}: strides {ours.stride()}, not {theirs.stride()}"
        if not isinstance(theirs, torch.Tensor | float):
            assert ours == theirs
        elif "empty" in entry.name:  # its values are whatever the memory held
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        elif error := attempt(assert_close, ours, theirs):
            assert attempt(is_about_as_accurate, entry, sample, position, ours, theirs) is True, f"{position}: {error}"


def fault_in(entry, samples, run, *args):
    """The exception that tells how `run` differs from eager, if it does."""

    def check():
        for row in zip(samples, run(entry, samples, *args), run_eagerly(entry, samples), strict=True):
            compare(entry, *row)

    return attempt(check)


def judge(entry, sample, fallbacks):
    fault = fault_in(entry, [sample], run_fusile, fallbacks)
    if fault is None:
        return "right", ""
    tensors_described = map_tensors(lambda x: f"{list(x.shape)} by {list(x.stride())}", sample)
    detail = f"{type(fault).__name__}: {' '.join(str(fault).split())[:300]} for {tensors_described}"
    return "excused" if fault_in(entry, [sample], run_aot_eager) else "wrong", detail


def judge_bad_call(entry, sample, fallbacks):
    """The verdict on a call that eager refuses, or None if it does not."""
    refusal = attempt(run_eagerly, entry, [sample])
    if not isinstance(refusal, Exception):
        return None
    outcome = attempt(run_fusile, entry, [sample], fallbacks)
    if isinstance(outcome, Exception) and "Fusile internal error" not in str(outcome):
        return "right", ""
    is_traced = not isinstance(attempt(run_aot_eager, entry, [sample]), Exception)
    return "excused" if is_traced else "wrong", f"eager says {str(refusal)[:200]!r}, but it gave {str(outcome)[:100]}"


def judge_bad_calls(entry, fallbacks):
    samples = [error.sample_input for error in entry.error_inputs("cpu")]
    return list(filter(None, (judge_bad_call(entry, ((s.input, *s.args), s.kwargs), fallbacks) for s in samples)))


def judge_samples(entry, samples, fallbacks):
    # Dynamo's cost is mostly per graph, so the samples are taken apart only if they fail together.
    together = samples and fault_in(entry, samples, run_fusile, fallbacks)
    if not together:
        return [("right", "")] * len(samples)
    verdicts = [judge(entry, sample, fallbacks) for sample in samples]
    if all(verdict == "right" for verdict, _ in verdicts) and not fault_in(entry, samples, run_aot_eager):
        verdicts[0] = "wrong", f"only in one graph: {together}"
    return verdicts


def check_entry(name, mode):
    signal.alarm(SECONDS_PER_ENTRY)
    entry, fallbacks = ENTRIES[name], set()
    if mode == "errors":
        verdicts = judge_bad_calls(entry, fallbacks)
    else:
        verdicts = judge_samples(entry, choose_samples(entry, mode), fallbacks)
    verdict, detail = min(verdicts, key=lambda pair: VERDICTS.index(pair[0]), default=("no sample", ""))
    right = sum(verdict == "right" for verdict, _ in verdicts)
    return {
        "verdict": verdict,
        "detail": detail,
        "samples": len(verdicts),
        "right": right,
        "fallbacks": sorted(fallbacks),
    }


def check_entries(jobs):
    """Yields a record for each job. They run in a child process, so that a crash fails only one."""
    jobs = collections.deque(jobs)
    while jobs:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            while jobs:
                name, mode = jobs.popleft()
                try:
                    yield {"name": name, "mode": mode, **child.submit(check_entry, name, mode).result()}
                except concurrent.futures.BrokenExecutor:
                    yield {"name": name, "mode": mode, "verdict": "wrong", "detail": "crashed or hung", "fallbacks": []}
                    break


def has_samples(entry, mode):
    if mode == "errors":
        return entry.error_inputs_func is not None
    # This private kernel takes its last strides for 1, and reads outside any other operand. So eager is no oracle.
    if mode.startswith("permuted") and entry.name.endswith("_scaled_dot_product_flash_attention_for_cpu"):
        return False
    return (entry.supports_autograd or not mode.endswith("gradients")) and entry.supports_dtype(MODES[mode], "cpu")


def select_jobs(options):
    jobs = [
        (name, mode)
        for mode in options.modes
        for name, entry in ENTRIES.items()
        if has_samples(entry, mode) and any(fnmatch.fnmatchcase(name, glob) for glob in options.only)
    ]
    return random.Random(0).sample(jobs, options.sample) if options.sample else jobs


def summarise(records):
    """Prints the counts and the faults, and returns whether there were none."""
    for mode in MODES:
        own = [record for record in records if record["mode"] == mode]
        counts = ", ".join(f"{sum(record['verdict'] == verdict for record in own)} {verdict}" for verdict in VERDICTS)
        generated = sum(record["verdict"] == "right" and not record["fallbacks"] for record in own)
        print(f"{mode}: {counts}; {generated} of {len(own)} right with no fallback")
    wrong = [record for record in records if record["verdict"] == "wrong"]
    for record in wrong:
        print("WRONG {name} in {mode}: {detail}".format(**record))
    return not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=pathlib.Path, help="a file of JSON lines; what it holds is not run again")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="entries by name")
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--sample", type=int, metavar="COUNT", help="run a seeded sample of the entries")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads
    # The database's own seeding cannot be traced. `observe` seeds instead.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

    jobs = select_jobs(options)
    with options.results.open("a+", buffering=1) as file:
        file.seek(0)
        records = {(record["name"], record["mode"]): record for record in map(json.loads, file)}
        for record in check_entries(job for job in jobs if job not in records):
            print(json.dumps(record), file=file)
            records[record["name"], record["mode"]] = record
    return 0 if summarise([records[job] for job in jobs]) else 1


if __name__ == "__main__":
    sys.exit(main())
