#!/usr/bin/env python3
"""Time one AdamW step over GPT-2's parameters: compiled, and with PyTorch's own fused kernel.

On a GPU the figure is the time that the device spends in kernels, as the profiler sees it. On a CPU it is wall time.
"""

import argparse

import torch
from torch.profiler import ProfilerActivity, profile

from measure import medians

WIDTH, LAYERS, WORDS, POSITIONS = 768, 12, 50257, 1024


def gpt2_parameters(device):
    linears = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    layer = [shape for linear in linears for shape in (linear, linear[1:])] + [(WIDTH,)] * 4
    shapes = [(WORDS, WIDTH), (POSITIONS, WIDTH), *layer * LAYERS, (WIDTH,), (WIDTH,)]
    parameters = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def device_seconds(step, repeats=10):
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    kernels = [
        event for event in profiler.events() if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    return sum(kernel.device_time for kernel in kernels) / 1e6 / repeats, len(kernels) // repeats


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    steps = {
        "fusile": torch.compile(torch.optim.AdamW(gpt2_parameters(device)).step, backend="fusile"),
        "fused=True": torch.optim.AdamW(gpt2_parameters(device), fused=True).step,
    }
    if device == "cpu":
        for name, seconds in medians(steps, device, 9).items():
            print(f"{name:12}{seconds * 1e3:8.3f} ms")
        return
    for name, step in steps.items():
        seconds, launches = device_seconds(step)
        print(f"{name:12}{seconds * 1e3:8.3f} ms in {launches} launches")


if __name__ == "__main__":
    main()
