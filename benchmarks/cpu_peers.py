#!/usr/bin/env python3
"""Time Fusile beside the runtimes that people deploy on CPUs, in float32 and in bfloat16.

The peers get the same model through ONNX and own their weights, so Fusile gets `freeze`. The sides take turns with a
pause, since each has spinning threads of its own.
"""

import argparse
import os
import statistics
import tempfile
import time

import onnxruntime
import openvino
import torch

from measure import agrees, level_the_cpu_field, seconds
from workloads import AsModule, models


def sides(name, folder):
    calls, threads = {}, torch.get_num_threads()
    for dtype in ("bfloat16", "float32"):
        os.environ["BENCHMARK_DTYPE"] = dtype
        torch.manual_seed(0)
        fn, (x,) = getattr(models, name)("cpu")
        run = torch.compile(fn, backend="fusile", options={"freeze": True})
        calls[f"fusile {dtype}"] = lambda run=run, x=x: run(x)
    # The exporter keeps NumPy's views of some weights, which `freeze` would then have to compare on each call.
    torch.manual_seed(0)
    fn, _ = getattr(models, name)("cpu")
    path = os.path.join(folder, f"{name}.onnx")
    torch.onnx.export(AsModule(fn).eval(), (x,), path, verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings)
    feed = {session.get_inputs()[0].name: x.numpy()}
    calls["onnxruntime float32"] = lambda: torch.from_numpy(session.run(None, feed)[0])
    for dtype, hint in (("float32", "f32"), ("bfloat16", "bf16")):
        config = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
        request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
        calls[f"openvino {dtype}"] = lambda r=request: torch.from_numpy(r.infer(feed, share_outputs=True)[0])
    for side, call in calls.items():
        assert "bfloat16" in side or agrees([call()], [fn(x)], False), f"{side} is wrong on {name}"
    return calls


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["bert", "gpt2", "resnet50", "swin", "convnext"])
    names = parser.parse_args().models
    level_the_cpu_field([])
    ratios = {"float32": [], "bfloat16": []}
    for name in names:
        torch._dynamo.reset()
        with tempfile.TemporaryDirectory() as folder:
            calls = sides(name, folder)
        samples = {side: [] for side in calls}
        for _ in range(7):
            for side, call in calls.items():
                time.sleep(0.25)
                call()
                samples[side].append(seconds(call, "cpu", 2))
        times = {side: statistics.median(values) for side, values in samples.items()}
        print(f"{name:10}" + "".join(f"{side:>21}{times[side] * 1e3:7.1f}" for side in sorted(times)), flush=True)
        for dtype, found in ratios.items():
            best = min(t for side, t in times.items() if side.endswith(f" {dtype}") and "fusile" not in side)
            found.append(best / times[f"fusile {dtype}"])
    means = {dtype: statistics.geometric_mean(found) for dtype, found in ratios.items()}
    print("fusile over the faster peer: " + ", ".join(f"{mean:.2f}x in {dtype}" for dtype, mean in means.items()))


if __name__ == "__main__":
    main()
