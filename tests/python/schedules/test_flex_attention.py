"""`flex_attention`, forward and backward."""

import functools
import random

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from attention import (
    GENERATED,
    Recorder,
    assert_gradients_are_about_as_accurate_as_eager,
    heads,
    peak_bytes,
    with_gradients,
)
from eager import assert_like_eager, compile_whole
from products import schedules_of

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def all_on_any_device(monkeypatch):
    """PyTorch refuses gradients on a CPU, although its reference gives them."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def test_flex_attention_takes_block_masks_captured_tensors_and_groups(device):
    document, slopes = torch.arange(200, device=device) // 70, torch.rand(4, device=device)
    blocks = create_block_mask(lambda b, h, i, j: (i > j) & (document[i] == document[j]), None, None, 200, 200, device)

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x - slopes[h] * (i - j), blocks, enable_gqa=True)

    factors = heads(200, 200, device=device, shared=2)
    assert "attention" in schedules_of(fn, *factors)
    assert_like_eager(fn, *factors)


@pytest.mark.parametrize("autocast", [False, True])
def test_flex_attention_gives_its_log_sum_exp(autocast, device):
    blocks = create_block_mask(lambda b, h, i, j: i > j, None, None, 200, 200, device)

    def fn(q, k, v):
        with torch.autocast(device, enabled=autocast):
            result, statistics = flex_attention(q, k, v, None, blocks, return_aux=AuxRequest(lse=True))
        return result, statistics.lse

    q, k, v = heads(200, 200, device=device)
    schedules = schedules_of(fn, q, k, v)
    assert schedules.count("attention") == 1 and "matmul" not in schedules
    # With values of one, no rounding of the weights shows.
    assert_like_eager(fn, q, k, torch.ones_like(v) if autocast else v)


MASKS = [
    lambda b, h, i, j: i >= 0,
    lambda b, h, i, j: i >= j,
    lambda b, h, i, j: (i - j).abs() < 70 + 9 * h,
    lambda b, h, i, j: (i // 90 == j // 90) & (i > j),
    lambda b, h, i, j: j < 30 + 100 * b,
]
SCORES = [
    lambda table: None,
    lambda table: lambda x, b, h, i, j: 4 * torch.tanh(x / 4),
    lambda table: lambda x, b, h, i, j: x - (i - j).abs() / (20 + h),
    lambda table: lambda x, b, h, i, j: x + table.detach()[(i - j).clamp(-8, 7)],
]


@pytest.mark.parametrize("seed", range(12))
def test_random_functions_have_gradients_about_as_accurate_as_eagers(seed, device):
    dice = random.Random(seed)
    queries, keys = dice.choice([5, 128, 210]), dice.choice([64, 200, 333])
    dtype = dice.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16])
    factors = heads(
        queries, keys, dice.choice([16, 40, 64, 128]), shared=dice.choice([1, 2]), dtype=dtype, device=device
    )
    blocks = create_block_mask(MASKS[seed % 5], 2, factors[0].size(1), queries, keys, device)
    score = SCORES[seed % 4](torch.randn(16, device=device))

    def fn(q, k, v):
        result, statistics = flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result + statistics.lse.clamp(min=0).to(q.dtype)[..., None] if seed % 3 == 0 else result

    assert_gradients_are_about_as_accurate_as_eager(compile_whole(fn, options=GENERATED), fn, *factors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_three_kernels_do_the_products_and_gradients_have_eagers_strides(dtype, device):
    blocks = create_block_mask(MASKS[1], None, None, 200, 200, device)

    def fn(q, k, v):
        return flex_attention(q, k, v, None, blocks)

    factors = [torch.randn(2, 200, 3, 32, dtype=dtype, device=device).transpose(1, 2) for _ in range(3)]
    backend = Recorder()
    results = with_gradients(torch.compile(fn, backend=backend, options=GENERATED), *factors)
    assert backend.steps.count("attention") == 3 and not [step for step in backend.steps if step.startswith("aten")]
    assert [x.stride() for x in results] == [x.stride() for x in with_gradients(fn, *factors)]


def random_blocks(leading, lengths, block, mask_mod, device):
    """A block mask that does not follow from its `mask_mod`, and the same as a mask for each score."""
    rows, columns = (-(-length // size) for length, size in zip(lengths, block, strict=True))
    states = torch.randint(3 if mask_mod else 2, (*leading, rows, columns), device=device)
    lists = []
    for state in (1, 2) if mask_mod else (1,):
        is_listed = (states == state).int()
        lists += [is_listed.sum(-1).int(), is_listed.argsort(descending=True).int()]
    blocks = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=block, mask_mod=mask_mod, seq_lengths=lengths)
    i, j = torch.arange(lengths[0], device=device)[:, None], torch.arange(lengths[1], device=device)
    each = states[:, :, i // block[0], j // block[1]]
    return blocks, (each == 2) | (each == 1) & (mask_mod(0, 0, i, j) if mask_mod else True)


def with_blocks(q, k, v, blocks):
    return flex_attention(q, k, v, None, blocks, enable_gqa=True)


def with_dense_mask(q, k, v, is_seen):
    is_seen = is_seen.repeat(1, q.size(1) // is_seen.size(1), 1, 1)
    return flex_attention(
        q, k, v, lambda x, b, h, i, j: x.where(is_seen[b % len(is_seen), h, i, j], -torch.inf), enable_gqa=True
    )


BLOCKS = {
    "blocks alone": ((1, 1), (256, 384), (128, 128), None),
    "full blocks, ragged": ((2, 1), (300, 333), (128, 64), MASKS[1]),
    "for each head": ((1, 4), (192, 512), (32, 32), MASKS[1]),
    "heads in turn": ((2, 2), (150, 200), (48, 16), MASKS[3]),
    "one query": ((2, 4), (1, 700), (128, 128), None),
    "long lists": ((1, 1), (40, 600), (8, 8), MASKS[1]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", BLOCKS.values(), ids=BLOCKS)
def test_unlisted_blocks_are_hidden_and_full_ones_skip_the_mask(case, dtype, device):
    blocks, is_seen = random_blocks(*case, device)
    compiled = compile_whole(with_blocks, options=GENERATED)
    assert_gradients_are_about_as_accurate_as_eager(
        lambda *factors: compiled(*factors, blocks),
        lambda *factors: with_dense_mask(*factors, is_seen),
        *heads(*case[1], 32, shared=2, dtype=dtype, device=device),
    )


def test_blocks_count_in_a_branch_too(device):
    blocks, is_seen = random_blocks(*BLOCKS["blocks alone"], device)

    def fn(q, k, v):
        return torch.cond(q.sum() < 1e9, lambda *x: with_blocks(*x, blocks), lambda q, k, v: q * 2, (q, k, v))

    factors = heads(256, 384, device=device)
    expected = with_gradients(with_dense_mask, *factors, is_seen)
    torch.testing.assert_close(with_gradients(compile_whole(fn), *factors), expected, rtol=1e-4, atol=1e-4)


def test_one_compilation_serves_the_blocks_of_all_lengths(device):
    compiled = compile_whole(with_blocks, dynamic=True, options=GENERATED)
    for call, lengths in enumerate([(300, 430), (700, 290), (384, 512)]):
        blocks, is_seen = random_blocks((1, 1), lengths, (128, 128), MASKS[1], device)
        factors = heads(*lengths, 32, count=5, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            actual = with_gradients(functools.partial(compiled, blocks=blocks), *factors)
        torch.testing.assert_close(actual, with_gradients(with_dense_mask, *factors, is_seen), rtol=1e-4, atol=1e-4)


def test_a_checkpoint_is_fused_too(device):
    def fn(q, k, v, slopes):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x - slopes[h] * (i - j).abs())

    arguments, backend = [x.to(device) for x in (*heads(), torch.rand(2))], Recorder()
    compiled = torch.compile(lambda *x: checkpoint(fn, *x, use_reentrant=False), backend=backend, options=GENERATED)
    actual = with_gradients(compiled, *arguments)
    assert "attention" in backend.steps and not [step for step in backend.steps if "flex" in step or step == "matmul"]
    torch.testing.assert_close(actual, with_gradients(fn, *arguments), rtol=1e-4, atol=1e-4)


def test_captured_tensors_get_their_gradients(device):
    def fn(q, k, v, slopes, table):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x * slopes[h] + table[(i - j).clamp(-8, 7) + 8])

    arguments = [x.to(device) for x in (*heads(), torch.rand(2), torch.randn(16))]
    actual = with_gradients(compile_whole(fn, options=GENERATED), *arguments)
    torch.testing.assert_close(actual, with_gradients(fn, *arguments), rtol=1e-4, atol=1e-4)


def test_one_compilation_serves_all_lengths(device):
    def fn(q, k, v):
        return flex_attention(q, k, v, lambda x, b, h, i, j: torch.where(i >= j, x, -torch.inf))

    compiled = compile_whole(fn, dynamic=True, options=GENERATED)
    with_gradients(compiled, *heads(140, 170, 32, count=3, dtype=torch.bfloat16, device=device))
    for sizes in [(300, 131, 32), (133, 700, 32)]:
        factors = heads(*sizes, count=3, dtype=torch.bfloat16, device=device)
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = with_gradients(compiled, *factors)
        torch.testing.assert_close(actual, with_gradients(fn, *factors), rtol=2**-6, atol=2**-5)


def test_memory_is_linear_in_the_length(device):
    def fn(q, k, v, table):
        def score(x, b, h, i, j):
            return torch.where((i - j).abs() < 99, x + table[(i - j).clamp(-8, 7) + 8], -torch.inf)

        return flex_attention(q, k, v, score)

    factors = [torch.randn(1, 1, 32768, 32, dtype=torch.bfloat16, device=device) for _ in range(3)]
    factors.append(torch.randn(16, device=device))
    assert factors[0].nbytes < peak_bytes(fn, *factors) <= 16 * factors[0].nbytes
