"""The GPU libraries' attention with dropout. What stands in for it compiles for a CPU too."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from attention import GENERATED, Recorder, distance, heads, peak_bytes, with_gradients
from eager import compile_whole

aten = torch.ops.aten
CHANCE, DEPTH = 0.3, 64


def window(q, k):
    return torch.zeros((), dtype=q.dtype, device=q.device).where(distance(q, k).abs() < 70, -math.inf)


CALLS = {
    "flash": lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(q, k, v, CHANCE, True)[0],
    "cudnn": lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(
        q, k, v, window(q, k)[None, None], True, CHANCE
    )[0],
    "efficient": lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(
        q, k, v, (window(q, k) + bias).expand(2, q.size(1), -1, -1), True, CHANCE
    )[0],
}


def kept_by(compiled, q, k, v, bias):
    """With equal scores, the rows of an identity as values show which weights are left."""
    parts = []
    for values in torch.eye(k.size(2), dtype=v.dtype, device=v.device).split(DEPTH, 1):
        parts.append(with_gradients(compiled, q * 0, k, values.expand_as(v).contiguous(), bias * 0)[0] != 0)
    return torch.cat(parts, -1)


@pytest.mark.parametrize(("name", "shared"), [("flash", 1), ("flash", 2), ("cudnn", 2), ("efficient", 1)])
def test_the_backward_drops_what_the_forward_did(name, shared, device):
    def fn(q, k, v, bias):
        return CALLS[name](q, k, v, bias) + 0 * bias[0, 0]

    def exact(q, k, v, bias):
        k, v = (x.repeat_interleave(shared, 1) for x in (k, v))
        causal = torch.zeros_like(bias).masked_fill(distance(q, k) < 0, -math.inf)
        mask = {"flash": causal, "cudnn": window(q, k), "efficient": window(q, k) + bias}[name]
        return ((q @ k.mT / math.sqrt(DEPTH) + mask).softmax(-1) * kept / (1 - CHANCE)) @ v + 0 * bias[0, 0]

    arguments = [*heads(192, 192, DEPTH, shared=shared), torch.randn(192, 192)]
    arguments = [x.to(device, torch.bfloat16) for x in arguments]
    backend = Recorder()
    compiled = torch.compile(fn, backend=backend, options=GENERATED)
    kept = kept_by(compiled, *arguments)
    results = with_gradients(compiled, *arguments), with_gradients(exact, *arguments, dtype=torch.float64)
    assert "attention" in backend.steps
    assert not [step for step in backend.steps if step == "matmul" or step.startswith("aten")]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 2**-7 * theirs.norm()


def test_weights_are_dropped_independently_and_anew_on_each_call(device):
    def fn(q, k, v, bias):
        return aten._scaled_dot_product_flash_attention(q, k, v, CHANCE)[0] + 0 * bias

    def assert_is_noise(x):
        assert x.mean().abs() < 4.5 / math.sqrt(x.numel())

    compiled = compile_whole(fn, options=GENERATED)
    arguments = [*heads(512, 256, DEPTH, dtype=torch.bfloat16, device=device), torch.zeros((), device=device)]
    noise = (kept_by(compiled, *arguments).double() - (1 - CHANCE)) / math.sqrt(CHANCE * (1 - CHANCE))
    assert_is_noise(noise)
    for dim in range(4):
        first, second = noise.chunk(2, dim)
        assert_is_noise(first * second)
    rows = noise[:, :, ::2] * noise[:, :, 1::2]
    assert_is_noise(rows[..., ::2] * rows[..., 1::2])
    for dim in (2, 3):
        assert 0.85 < noise.sum(dim).var() / noise.size(dim) < 1.15
    assert not torch.equal(compiled(*arguments), compiled(*arguments))


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_checkpoint_drops_the_same_weights_again(where, device):
    def fn(q, k, v):
        return CALLS["cudnn"](q, k, v, None)

    def gradients(run):
        factors = [x.clone().requires_grad_() for x in arguments]
        torch.manual_seed(0)
        result = run(*factors)
        result.square().sum().backward()
        return result, *(x.grad for x in factors)

    arguments, plain = heads(128, 128, DEPTH, dtype=torch.bfloat16, device=device), compile_whole(fn, options=GENERATED)
    runs = {
        "inside": compile_whole(lambda *x: checkpoint(fn, *x, use_reentrant=False), options=GENERATED),
        "outside": lambda *x: checkpoint(plain, *x, use_reentrant=True),
    }
    torch.testing.assert_close(gradients(runs[where]), gradients(plain))


@pytest.mark.parametrize(("fill", "mean"), [(-1e9, 1), (-1e30, 1), (-math.inf, 0)])
def test_a_query_that_sees_no_key_gets_what_the_library_gives(fill, mean, device):
    def fn(q, k, v, mask):
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 1e-7)[:2]

    q, k, v = heads(40, 128, DEPTH, dtype=torch.bfloat16, device=device)
    mask = torch.zeros(2, 2, 40, 128, dtype=q.dtype, device=device)
    mask[:, :, :5] = fill
    result, log_sum_exp = compile_whole(fn)(q, k, torch.ones_like(v), mask)
    assert (result[:, :, :5] == mean).all() and log_sum_exp.shape == (2, 2, 64)
    torch.testing.assert_close(log_sum_exp[:, :, 5:40], (q.float() @ k.float().mT / 8).logsumexp(3)[:, :, 5:])


@pytest.mark.parametrize("name", ["cudnn", "efficient"])
def test_one_compilation_serves_all_lengths(name, device):
    def fn(q, k, v):
        return CALLS[name](q, k, v, 0)

    compiled = compile_whole(fn, dynamic=True, options=GENERATED)
    with_gradients(compiled, *heads(136, 200, 32, count=3, dtype=torch.bfloat16, device=device))
    q, k, v = heads(312, 328, 32, count=3, dtype=torch.bfloat16, device=device)
    with torch.compiler.set_stance("fail_on_recompile"):
        result = with_gradients(compiled, q * 0, k, torch.ones_like(v))[0]
    assert abs(result.float().mean() - 1) < 0.01 < result.float().std()


def test_a_mask_of_positions_takes_no_memory(device):
    factors = [torch.randn(1, 1, 32768, 16, dtype=torch.bfloat16, device=device) for _ in range(3)]
    assert peak_bytes(lambda *x: CALLS["cudnn"](*x, None), *factors) <= 2 * 8 * factors[0].nbytes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("is_causal", [False, True])
def test_results_and_gradients_have_eagers_strides(is_causal):
    def fn(q, k, v):
        mask = None if is_causal else distance(q, k) > -9
        return F.scaled_dot_product_attention(q, k, v, mask, CHANCE, is_causal)

    factors = [torch.randn(2, 200, 3, 64, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for _ in range(3)]
    backend = Recorder()
    actual = with_gradients(torch.compile(fn, backend=backend, options=GENERATED), *factors)
    assert backend.steps.count("attention") == 4
    for ours, theirs in zip(actual, with_gradients(fn, *factors), strict=True):
        assert ours.stride() == theirs.stride() and 0.9 < ours.norm() / theirs.norm() < 1.1
