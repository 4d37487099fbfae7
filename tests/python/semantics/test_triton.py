"""A user's Triton kernels run between generated ones."""

import pytest
import torch

from eager import assert_like_eager, compile_whole

if not torch.cuda.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

import triton
import triton.language as tl


@triton.jit
def accumulate(total, addend, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(total + at, tl.load(total + at, at < count) + tl.load(addend + at, at < count), at < count)


@pytest.mark.parametrize("dynamic", [False, True])
def test_triton_kernel(dynamic):
    def fn(x, y):
        fresh = x.T.exp()
        for total in (fresh, y):
            accumulate[(triton.cdiv(x.numel(), 128),)](total, x * 2, x.numel(), 128)
        return fresh + 1, y.sum(0)

    compiled = compile_whole(fn, dynamic=dynamic)
    for shape in [(20, 30), (7, 9)]:
        assert_like_eager(fn, *(torch.randn(shape, device="cuda") for _ in range(2)), compiled=compiled)
