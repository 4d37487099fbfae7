"""What eager does where its releases differ, found by asking it."""

import contextlib

import torch

from fusile._pytorch.tensors import with_real_tensors

INT4_BLOCK = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 0)
CLAMP_SATURATES = False
with with_real_tensors():
    FLOAT8_SATURATES = bool(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isfinite())
    # It is just past a tie between two float16 values, but float32 rounds it to that tie.
    ROUNDS_DOUBLES_ONCE = bool(torch.tensor(1 + 2**-11 + 2**-30, dtype=torch.float64, device="cpu").half() > 1)
    with contextlib.suppress(RuntimeError):
        CLAMP_SATURATES = torch.zeros(1, dtype=torch.int8, device="cpu").clamp(max=128) is not None
