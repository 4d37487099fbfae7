"""Writes random training steps: loops over products and rows, with state that is read and then written.

All values are matrices of one shape, so any statement is valid. As a program, it prints the peaks of memory of the
steps that its arguments name: a device, then seeds.
"""

import ctypes
import json
import linecache
import pathlib
import random
import sys
from dataclasses import dataclass

import torch

import fusile

WEIGHTS = 12
# `v` is the new value, `a` and `b` are earlier ones, `s` and `t` are states, and `n` is a count.
VALUES = [
    "{v} = {a} * {b}",
    "{v} = {a}.tanh() + {b}.sin()",
    "{v} = {a} @ w[{n}]",
    "{v} = {a} * ({s} + 1)",
    "{v} = {a} * {s}[0].repeat(len(x), 1)",
    "{v} = {a} * {s}[torch.arange(len(x), device=x.device) % 3]",
    "{v} = {a} * {s}.flip(0).sigmoid() + {t}.mean(0)",
    "{v} = sum({a} @ each for each in w[:{n}])",
    "{v} = sum((({a} + k) @ w[0]).relu() for k in range({n})) / 64",
    "{v} = {a}\nfor _ in range({n}): {v} = ({v} @ w[1]).tanh()",
    "{v} = torch.zeros_like(x)\nfor k in range({n}): {v}[k] = {a}[k] * k",
    "{v} = {a} @ w[2]\nfor k in range({n}): {v}[:, k] += {v}[:, k + 1] * 0.5",
    "{v} = {a} + 1\nfor k in range({n}): {v}[k::16] = {b}[k::16] * 2",
]
WRITES = [
    "{s}.add_({a}.detach())",
    "{s}.mul_(0.5).add_({t})",
    "{s}[{n}] = {a}[0].detach()",
    "{s}.copy_({t}.detach() * 2)",
]


@dataclass(frozen=True)
class Step:
    source: str
    used: list  # for each output, whether the loss has it

    def function(self):
        # PyTorch 2.11 counts all functions that have no source file as recompilations of one.
        path, scope = "random_step_source.py", {"torch": torch}
        linecache.cache[path] = (len(self.source), None, self.source.splitlines(keepends=True), path)
        exec(compile(self.source, path, "exec"), scope)
        return scope["step"]

    def loss(self, outputs):
        return sum(output.mean() for output, is_used in zip(outputs, self.used, strict=True) if is_used)


def random_step(seed):
    dice, values, lines = random.Random(seed), ["x"], []
    for _ in range(dice.randint(3, 6)):
        states = dice.sample(["s", "t"], 2)
        names = {"v": f"v{len(values)}", "a": values[-1], "b": dice.choice(values), "s": states[0], "t": states[1]}
        for table in (VALUES, WRITES)[: dice.randint(1, 2)]:
            lines += dice.choice(table).format(**names, n=dice.randint(5, WEIGHTS - 1)).splitlines()
        values.append(names["v"])
    # The slope of the last is infinite.
    lines.append(f"return {values[-1]}, {dice.choice(values[1:])} * 2, ({dice.choice(values)} * 0).sqrt()")
    source = "def step(x, w, s, t):\n" + "".join(f"    {line}\n" for line in lines)
    return Step(source, [*dice.choice([(True, True), (True, False), (False, True)]), False])


def arguments(rows, columns, device, dtype=torch.float64, shared_rows=0):
    """`shared_rows` are both the last of one state and the first of the other."""
    generator = torch.Generator().manual_seed(0)

    def numbers(count):
        return (torch.randn(count, columns, generator=generator) / columns**0.5).to(device, dtype)

    x, weights = numbers(rows).requires_grad_(), [numbers(columns).requires_grad_() for _ in range(WEIGHTS)]
    memory = numbers(2 * rows - shared_rows)
    states = [memory[:rows], memory[-rows:]]
    return x, weights, *(states if shared_rows else map(torch.clone, states))


def peak_of(call, device):
    """The most bytes in use during the call, over those before it."""
    fusile.empty_cache()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def resident(key):
        lines = pathlib.Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))

    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def peaks(step, trains, device):
    """Fusile's and eager's, with values of 8 MiB."""
    inputs = arguments(65536, 32, device, torch.float32)

    def call(run):
        with torch.set_grad_enabled(trains):
            outputs = run(*inputs)
        if trains:
            torch.autograd.grad(step.loss(outputs), [inputs[0], *inputs[1]], allow_unused=True)

    torch.compiler.reset()
    runs = [torch.compile(step.function(), backend="fusile", fullgraph=True), step.function()]
    call(runs[0])
    return [peak_of(lambda run=run: call(run), device) for run in runs]


if __name__ == "__main__":
    # Freed memory goes back to the system at once, so that what is resident is what is in use.
    m_mmap_threshold = -3
    ctypes.CDLL(None).mallopt(m_mmap_threshold, 1 << 17)
    print(json.dumps({seed: peaks(random_step(int(seed)), int(seed) % 2 == 0, sys.argv[1]) for seed in sys.argv[2:]}))
