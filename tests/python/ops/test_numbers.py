"""Numbers that are only known at run time stay inside generated kernels."""

import pytest
import torch

import fusile
from eager import assert_like_eager, compile_whole

FLOATS = {
    "arguments": lambda x, eps, scale: (x + eps) * scale,
    "bfloat16": lambda x, eps, scale: x.bfloat16() * scale + eps,
    "of a size": lambda x, *_: x * x.shape[1] ** -0.5,
    "of a size, where no tensor may stand": lambda x, *_: (
        torch.full_like(x, x.shape[1] ** -0.5).clamp(max=1 / len(x)) + x
    ),
}


@pytest.mark.parametrize("name", FLOATS)
def test_python_floats(name, device):
    fn = FLOATS[name]
    report = fusile.explain(fn, torch.randn(5, 8, device=device), 0.5, 0.3, dynamic=True)
    assert report.fallbacks == []
    compiled = compile_whole(fn, dynamic=True)
    for count, (shape, eps, scale) in enumerate([((5, 8), 1e-3, 0.3), ((9, 70), -2.5, 1e30), ((3, 4), 0.0, -0.0)]):
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_like_eager(fn, torch.randn(shape, device=device), eps, scale, compiled=compiled)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.float64]
)
def test_a_0d_cpu_tensor_beside_any_device(dtype, device):
    def fn(x, number):
        return x * number, (x + number * number).to(torch.float64)

    x = torch.ones(3, 4, dtype=dtype, device=device)
    assert fusile.explain(fn, x, torch.ones((), dtype=dtype)).fallbacks == []
    compiled = compile_whole(fn)
    for number in torch.tensor([0, 1, -3, 2**52 + 12345, -(2**30)]).to(dtype):
        torch.testing.assert_close(compiled(x, number), fn(x, number), rtol=0, atol=0)


def test_a_graph_may_mix_devices(device):
    def fn(x, on_cpu):
        total = on_cpu.sum()
        on_cpu.add_(1)
        return x * total + on_cpu.to(x.device), x.sum(0).cpu() * on_cpu, total.to(x.device)

    assert_like_eager(fn, torch.randn(3, 4, device=device), torch.randn(4))
