#!/usr/bin/env python3
"""Serve a stream of new sequence lengths with one dynamic compilation.

The stall is what the first call at each length takes beyond a repeat of it, summed over the stream. It leaves out the
very first call. A few of the lengths are then timed against a compilation for that length alone.
"""

import argparse
import random
import statistics

import torch
import torch.nn.functional as F
import transformers as hf

import measure
from workloads.kernels import _dtype

LONGEST = 512


def _model(kind, config, device):
    model = kind(config).to(device, _dtype(device)).eval()
    return lambda x: model(inputs_embeds=x)[0], lambda length: (1, length, config.hidden_size)


def bert(device):
    return _model(hf.BertModel, hf.BertConfig(num_hidden_layers=2), device)


def llama(device):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return _model(hf.LlamaModel, hf.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False), device)


def softmax(device):
    return lambda x: (x * 0.125).softmax(-1), lambda length: (4096, length)


def pooled(device):
    return lambda x: F.gelu(F.layer_norm(x, [1024])).mean(1), lambda length: (8, length, 1024)


def serve(workload, options):
    fn, shape_at = workload(options.device)

    def call(run, length):
        x = torch.randn(shape_at(length), device=options.device, dtype=_dtype(options.device))
        if run is served:
            torch._dynamo.maybe_mark_dynamic(x, 1)
        return lambda: run(x)

    torch.compiler.reset()
    served = torch.compile(fn, backend="fusile")
    lengths = random.Random(options.seed).sample(range(2, LONGEST + 1), options.lengths)
    call(served, lengths[0])()
    stalls = []
    for length in lengths[1:]:
        first, repeat = (measure.seconds(each, options.device) for each in [call(served, length)] * 2)
        stalls.append(first - repeat)

    ratios = {}
    for length in sorted(lengths)[:: options.lengths // 7]:
        alone = torch.compile(lambda x: fn(x), backend="fusile", dynamic=False)
        times = measure.medians({run: call(run, length) for run in (served, alone)}, options.device, 9)
        ratios[length] = times[served] / times[alone]
    halves = " and ".join(f"{sum(half):.2f}" for half in (stalls[: len(stalls) // 2], stalls[len(stalls) // 2 :]))
    print(f"{workload.__name__:8} stalls {halves} s in the stream's two halves, at most {max(stalls):.2f} s at once")
    listed = ", ".join(f"{length}: {ratio:.2f}" for length, ratio in ratios.items())
    print(f"{'':8} time over that of its own kernels {statistics.geometric_mean(ratios.values()):.2f} ({listed})")


def main():
    workloads = {each.__name__: each for each in (bert, llama, softmax, pooled)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=list(workloads), choices=list(workloads))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--lengths", type=int, default=120, choices=range(7, LONGEST), metavar="COUNT")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    measure.prepare(["fusile"], options.device)
    torch._dynamo.config.recompile_limit = 16
    with torch.no_grad():
        for name in options.only:
            serve(workloads[name], options)


if __name__ == "__main__":
    main()
