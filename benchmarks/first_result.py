#!/usr/bin/env python3
"""Time a new process from its start to a model's first result, beside the runtimes that people deploy on CPUs.

Each is used from Python, with its file in the system's cache. OpenVINO has its own cache of compiled models filled.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import openvino
import torch

import fusile
from workloads import AsModule, models

RUNS = {
    "fusile": "import fusile; fusile.load('model.fusile')(x)",
    "onnxruntime": "import onnxruntime as o; s = o.InferenceSession('model.onnx'); "
    "s.run(None, {s.get_inputs()[0].name: x})",
    "openvino": "import openvino as o; "
    "o.Core().compile_model('model.xml', 'CPU', {'INFERENCE_PRECISION_HINT': 'f32', 'CACHE_DIR': 'cache'})(x)",
    "aotinductor": "import torch._inductor as i, torch; i.aoti_load_package('model.pt2')(torch.from_numpy(x))",
}
BEFORE = "import numpy, os; x = numpy.load('x.npy')"
AFTER = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], flush=True); os._exit(0)"


def write_files(name, folder):
    fn, (x,) = getattr(models, name)("cpu")
    np.save(f"{folder}/x.npy", x)
    program = torch.export.export(AsModule(fn).eval(), (x,))
    fusile.export(program, f"{folder}/model.fusile")
    torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
    torch.onnx.export(AsModule(fn).eval(), (x,), f"{folder}/model.onnx", verbose=False)
    openvino.save_model(openvino.convert_model(f"{folder}/model.onnx"), f"{folder}/model.xml", compress_to_fp16=False)


def start(run, folder):
    """The seconds, and the peak of resident megabytes."""
    began = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", f"{BEFORE}; {run}; {AFTER}"], cwd=folder)
    return time.perf_counter() - began, int(kilobytes.split()[-1]) * 1024 / 1e6


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["bert", "resnet50"])
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            write_files(name, folder)
            rounds = [{side: start(run, folder) for side, run in RUNS.items()} for _ in range(6)][1:]
        for side in RUNS:
            seconds, megabytes = map(statistics.median, zip(*(each[side] for each in rounds), strict=True))
            print(f"{name:10}{side:13}{seconds:7.2f} s{megabytes:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
