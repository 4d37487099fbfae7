"""What stands in for the GPU's library kernels of attention. Their definitions compile for a CPU too."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusile
from attention import GENERATED, Recorder, distance, heads, with_gradients
from eager import compile_whole
from fusile._pytorch import cudnn
from products import schedules_of

aten = torch.ops.aten
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CLOSE = {"atol": 2**-6, "rtol": 2**-7}


def added(q, k, fill):
    sees = (distance(q, k) > -30) & (torch.arange(q.size(-2), device=q.device)[:, None] != 3)
    return torch.where(sees, *(torch.scalar_tensor(x, dtype=q.dtype, device=q.device) for x in (0, fill)))[None, None]


CALLS = {
    "cudnn": (
        -65504,
        lambda q, k, v, mask: aten._scaled_dot_product_cudnn_attention(q, k, v, mask, q.requires_grad, scale=0.3),
    ),
    "efficient": (
        -math.inf,
        lambda q, k, v, mask: aten._scaled_dot_product_efficient_attention(
            q, k, v, mask.expand(2, 2, -1, -1), q.requires_grad, scale=0.3
        ),
    ),
}


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("fill", "call"), CALLS.values(), ids=CALLS)
def test_a_masked_call_is_one_kernel_that_skips_keys(fill, call, queries, device):
    def fn(q, k, v):
        return call(q, k, v, added(q, k, fill))[0]

    q, k, v = heads(queries, 1024, 32, dtype=torch.bfloat16, device=device)
    expected = F.scaled_dot_product_attention(*(x.double() for x in (q, k, v, added(q, k, fill))), scale=0.3)
    if queries == 1:
        k[:, :, 512:] = v[:, :, 512:] = math.nan
    assert schedules_of(fn, q, k, v, options=GENERATED) == ["attention"]
    torch.testing.assert_close(compile_whole(fn, options=GENERATED)(q, k, v).double(), expected, **CLOSE)


@pytest.mark.parametrize(("fill", "call"), CALLS.values(), ids=CALLS)
def test_a_masked_call_trains_in_three_kernels(fill, call, device):
    factors = heads(100, 256, 32, dtype=torch.bfloat16, device=device)
    # The stand-in's size leaves float32 few digits for a query that sees no key.
    mask = added(*factors[:2], fill).clone()
    mask[:, :, 3, 0] = 0
    backend = Recorder()
    compiled = torch.compile(lambda q, k, v: call(q, k, v, mask)[0], backend=backend, options=GENERATED)
    actual = with_gradients(compiled, *factors)
    exact = with_gradients(
        lambda *factors: F.scaled_dot_product_attention(*factors, mask.double(), scale=0.3),
        *factors,
        dtype=torch.float64,
    )
    assert backend.steps.count("attention") == 3 and not [step for step in backend.steps if step.startswith("aten")]
    for ours, theirs in zip(actual, exact, strict=True):
        assert (ours - theirs).norm() <= 2**-7 * theirs.norm()


@pytest.mark.parametrize("keys", [256, 200])
def test_a_mask_gets_its_gradient(keys, device):
    def fn(q, k, v, bias):
        return CALLS["efficient"][1](q, k, v, F.pad(bias, (0, -keys % 16))[..., :keys])[0]

    arguments = [*heads(100, keys, 32, dtype=torch.bfloat16, device=device), torch.randn(2, 100, keys).to(device)]
    arguments[3] = (arguments[3] + added(*arguments[:2], -math.inf)[0]).bfloat16()
    backend = Recorder()
    actual = with_gradients(torch.compile(fn, backend=backend, options=GENERATED), *arguments)
    exact = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, scale=0.3), *arguments, dtype=torch.float64)
    assert backend.steps.count("attention") == 4 and not [step for step in backend.steps if step.startswith("aten")]
    for ours, theirs in zip(actual, exact, strict=True):
        assert (ours - theirs).norm() <= 2**-7 * theirs.norm()


@on_gpu
@pytest.mark.parametrize("options", [{}, GENERATED], ids=["auto", "generated"])
@pytest.mark.parametrize("kind", ["bool", "added", "learnt", "causal"])
@pytest.mark.parametrize("name", ["EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_backend_gives_eagers_gradients(name, kind, options):
    def fn(q, k, v, bias):
        mask = {"bool": added(q, k, 1) == 0, "added": added(q, k, -math.inf), "learnt": added(q, k, -math.inf) + bias}
        return F.scaled_dot_product_attention(q, k, v, mask.get(kind), is_causal=kind == "causal") + bias.mean()

    factors = [*heads(150, 200, 64, dtype=torch.bfloat16, device="cuda"), torch.randn(150, 200).bfloat16().cuda()]
    with sdpa_kernel([getattr(SDPBackend, name), SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        actual, expected = with_gradients(compile_whole(fn, options=options), *factors), with_gradients(fn, *factors)
    torch.testing.assert_close(actual, expected, atol=2**-5, rtol=2**-6)


@on_gpu
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("name", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_librarys_backward_gets_the_seeds_of_its_forward(name, dropout):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)

    factors, compiled = heads(256, 256, 64, dtype=torch.bfloat16, device="cuda"), compile_whole(fn)
    with sdpa_kernel(getattr(SDPBackend, name)):
        for _ in range(3):
            torch.testing.assert_close(with_gradients(compiled, *factors), with_gradients(fn, *factors), **CLOSE)


@on_gpu
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("name", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_each_backend_gives_eagers_result(name, queries):
    def fn(q, k, v):
        mask = None if name == "FLASH_ATTENTION" else added(q, k, 1) == 0
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None and queries > 1)

    factors = heads(queries, 200, 64, dtype=torch.bfloat16, device="cuda")
    with sdpa_kernel(getattr(SDPBackend, name)):
        assert schedules_of(fn, *factors, options=GENERATED).count("attention") == 1
        actual, expected = compile_whole(fn, options=GENERATED)(*factors), fn(*factors)
    torch.testing.assert_close(actual, expected, check_stride=True, **CLOSE)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.preserve_format, torch.contiguous_format], ids=str)
def test_gradients_are_right_after_eager_has_had_another_layout_of_the_results_gradient(
    layout, dynamic, device, monkeypatch
):
    def fn(q, k, v):
        return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)[0]

    monkeypatch.setattr(cudnn, "PLANS_KNOW_THE_GRADIENT", False)
    # Eager's own plans for the two layouts would clash at one length.
    length = 136 if layout == torch.preserve_format else 144
    factors = [
        torch.randn(2, length, 3, 64, dtype=torch.bfloat16, device=device).transpose(1, 2).requires_grad_()
        for _ in range(3)
    ]
    gradient = torch.randn_like(factors[0], memory_format=layout)
    expected = torch.autograd.grad(F.scaled_dot_product_attention(*factors), factors, gradient)
    compiled = compile_whole(fn, dynamic=dynamic, options={} if device == "cuda" else GENERATED)
    torch.testing.assert_close(torch.autograd.grad(compiled(*factors), factors, gradient), expected, **CLOSE)


@on_gpu
def test_dense_causal_attention_stays_with_the_library():
    factors = heads(512, 512, 64, dtype=torch.bfloat16, device="cuda")
    report = fusile.explain(lambda *factors: F.scaled_dot_product_attention(*factors, is_causal=True), *factors)
    assert len(report.fallbacks) == 1 and not report.kernels


def test_a_step_of_decoding_takes_few_kernels(device):
    def rotated(x, cos, sin):
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin

    def fn(q, k, v, keys, values, cos, sin, position):
        keys.index_copy_(2, position, rotated(k, cos, sin))
        values.index_copy_(2, position, v)
        mask = torch.arange(2048, device=device) <= position[:, None]
        return F.scaled_dot_product_attention(rotated(q, cos, sin), keys, values, mask, enable_gqa=True)

    options = {"dtype": torch.bfloat16, "device": device}
    arguments = [
        *heads(1, 1, 64, shared=4, **options),
        *heads(1, 2048, 64, **options)[1:],
        *torch.rand(2, 64, **options),
    ]
    arguments.append(torch.tensor([700], device=device))
    copies = [x.clone() for x in arguments]
    torch.testing.assert_close(compile_whole(fn)(*arguments), fn(*copies), **CLOSE)
    assert all(map(torch.equal, arguments, copies))
    # A GPU writes to both caches in one launch.
    assert len(schedules_of(fn, *arguments)) == (2 if device == "cuda" else 3)
