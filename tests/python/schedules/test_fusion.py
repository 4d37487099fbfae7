"""What shares a kernel."""

import pytest
import torch
import torch.nn.functional as F

import fusile
from eager import assert_like_eager


def rms_norm(x, y, gain):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain


def residual_layer_norm(x, y, gain):
    total = x + y
    return total, F.layer_norm(total, gain.shape, gain, gain)


ONE_KERNEL = {
    "chain": ("pointwise", lambda x, y, gain: F.gelu(x + gain) * y.sigmoid()),
    "siblings": ("pointwise", lambda x, y, gain: (x + y, x - y)),
    "views": ("pointwise", lambda x, y, gain: (x + y).view(6, 4, 200)[:, 1:3].flatten(1) * 2),
    "softmax": ("reduction", lambda x, y, gain: x.softmax(-1)),
    "masked softmax": ("reduction", lambda x, y, gain: (x * 0.125).masked_fill(y > 1, -torch.inf).softmax(-1) * y),
    "residual layer norm": ("reduction", residual_layer_norm),
    "rms norm": ("reduction", rms_norm),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel(name, dynamic, device):
    schedule, fn = ONE_KERNEL[name]
    arguments = [torch.randn(shape, device=device) for shape in [(24, 200), (24, 200), (200,)]]
    report = fusile.explain(fn, *arguments, dynamic=dynamic)
    assert [kernel.schedule for kernel in report.kernels] == [schedule]
    assert report.fallbacks == []
    assert_like_eager(fn, *arguments)


def test_views_around_a_library_call_make_no_kernel(device):
    def fn(x, weight):
        return F.linear(x, weight)[:, 1:].transpose(0, 1)

    arguments = torch.randn(2, 5, 8, device=device), torch.randn(6, 8, device=device)
    assert fusile.explain(fn, *arguments, options={"matmul": "aten"}).kernels == []
    assert_like_eager(fn, *arguments)


def test_large_groups_still_merge_with_each_other(device):
    report = fusile.explain(lambda x: [x + term for term in range(1, 81)], torch.randn(64, 64, device=device))
    assert len(report.kernels) == 1
