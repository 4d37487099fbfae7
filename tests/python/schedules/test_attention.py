"""Attention as one kernel, however it is written."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import fusile
from attention import GENERATED, SPELLINGS, assert_about_as_accurate_as_eager, causal, distance, heads, random_attention
from eager import assert_like_eager, compile_whole
from fusile._backend import Backend, Debug
from products import laid_out, schedules_of


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("fn", SPELLINGS.values(), ids=SPELLINGS)
def test_any_spelling_is_one_kernel(fn, device):
    schedules = schedules_of(fn, *heads(device=device), options=GENERATED)
    assert schedules.count("attention") == 1 and "matmul" not in schedules
    torch.compiler.reset()
    assert_like_eager(fn, *heads(device=device), compiled=compile_whole(fn, options=GENERATED))


LOOK_ALIKES = {
    "the weights are returned": lambda q, k, v: (weights := (q @ k.mT).softmax(-1), weights @ v),
    "the scores are returned": lambda q, k, v: (scores := q @ k.mT, scores.softmax(-1) @ v),
    "along the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "in groups of keys": lambda q, k, v: (q @ k.mT).unflatten(-1, (2, -1)).softmax(-1).flatten(-2) @ v,
    "symmetric scores": lambda q, k, v: ((scores := q @ k.mT) + scores.mT).softmax(-1) @ v,
    "centred scores": lambda q, k, v: ((scores := q @ k.mT) / scores.abs().mean(-1, True)).softmax(-1) @ v,
    "reshaped scores": lambda q, k, v: (q @ k.mT).permute(0, 2, 1, 3).reshape(2, 2, 32, 32).softmax(-1) @ v,
    "rounded weights": lambda q, k, v: (0 * q @ k[:, :, 2:].mT).softmax(-1).bfloat16().float() @ v[:, :, 2:],
    "the weights twice": lambda q, k, v: (weights := (q @ k.mT).softmax(-1)) @ weights,
}


@pytest.mark.parametrize("fn", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_what_only_looks_like_attention_is_right(fn):
    assert_like_eager(fn, *heads(32, 32, 8), compiled=compile_whole(fn, options=GENERATED))


@pytest.mark.parametrize("seed", range(40))
def test_any_schedule_is_about_as_accurate_as_eager(seed, device):
    dice = random.Random(seed)
    queries, keys = dice.choice([1, 7, 32, 75]), dice.choice([2, 31, 64, 130, 301])
    dtype = dice.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16])
    widths = dice.choice([2, 9, 32, 72]), dice.choice([3, 16, 40, 128])
    factors = heads(queries, keys, *widths, shared=dice.choice([1, 3]), dtype=dtype)
    # Runs of hidden keys, which may be a whole row.
    data = (torch.arange(keys) - dice.randrange(keys)).abs() < torch.randint(keys // 2, keys + 1, (queries, 1))
    fn = random_attention(dice)
    compiled = torch.compile(fn, backend=Backend(Debug(seed if seed % 4 else None, "attention")), options=GENERATED)
    assert_about_as_accurate_as_eager(
        compiled, fn, *(laid_out(x, dice).to(device, dtype) for x in factors), data.to(device)
    )


@pytest.mark.parametrize(
    "sizes", [(100, 300, 256), (100, 300, 160), (130, 2100, 64), (1, 9000, 128), (4, 1500, 64)], ids=str
)
def test_wide_heads_and_long_caches_are_about_as_accurate_as_eager(sizes, device):
    def fn(q, k, v):
        return (q @ k.mT / 16).masked_fill(distance(q, k) < -k.size(-2) // 2, -math.inf).softmax(-1) @ v

    assert_about_as_accurate_as_eager(compile_whole(fn), fn, *heads(*sizes, dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize("fn", [causal, SPELLINGS["library"], SPELLINGS["library, grouped"]])
def test_one_kernel_serves_all_sizes(fn, device):
    compiled = compile_whole(fn, dynamic=True, options=GENERATED)
    compiled(*heads(40, 70, 16, count=3, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in [(2, 3, 4), (300, 5, 16), (33, 700, 24), (64, 128, 80)]:
            assert_like_eager(fn, *heads(*sizes, count=3, device=device), compiled=compiled)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo().min, -1e4])
def test_a_query_that_sees_no_key_gets_what_eager_gives(fill, device):
    def fn(q, k, v, hidden):
        added = torch.zeros(hidden.shape, device=device).masked_fill(hidden, fill)
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v, F.scaled_dot_product_attention(q, k, v, added)

    hidden = (torch.arange(600) > 100) | (torch.arange(40)[:, None] == 17)
    q, k, v = heads(keys=600, device=device)
    assert_like_eager(fn, q.round(), k.round(), v, hidden.to(device))


@pytest.mark.parametrize("seed", [None, *range(1, 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_what_a_query_sees_of_nans_and_infinities_shows(poison, dtype, seed, device):
    def fn(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    q, k, v = heads(keys=300, dtype=dtype, device=device)
    q[0, 0, 3, 1] = k[0, 1, 280, 2] = v[1, 0, 5, 7] = poison
    actual = torch.compile(fn, backend=Backend(Debug(seed, "attention")))(q, k, v)
    assert torch.equal(actual.isfinite(), fn(q.double(), k.double(), v.double()).isfinite())


def test_a_nan_in_a_bias_shows_through_an_added_mask():
    def fn(q, k, v, mask):
        return (q @ k.mT - torch.log1p(distance(q, k) / 100) + mask).softmax(-1) @ v

    assert_like_eager(fn, *heads(40, 300), torch.full((40, 300), -math.inf).triu(1))


def test_a_bad_index_under_a_mask_raises():
    def fn(q, k, v, table, index):
        return (q @ k.mT * table[index]).masked_fill(distance(q, k) < 0, -math.inf).softmax(-1) @ v

    with pytest.raises(IndexError):
        compile_whole(fn)(*heads(40, 600), torch.randn(300), torch.arange(600).repeat(2, 2, 40, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mean_of_huge_values_is_finite(dtype, device):
    q, k, v = heads(dtype=dtype, device=device)
    assert_like_eager(causal, q * 0, k, v * 0 + 2.0**125)


def test_a_costly_bias_that_layers_share_is_computed_once():
    def fn(x, table):
        bias = table.erf().sin()
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(x, x, x, bias), x, x, bias)

    kernels = fusile.explain(fn, torch.randn(1, 8, 1024, 16), torch.randn(1024, 1024)).kernels
    assert [kernel.schedule for kernel in kernels if "aten.sin.default" in kernel.ops] == ["pointwise"]


def test_verify_checks_the_librarys_attention(caplog):
    assert_like_eager(
        SPELLINGS["library"], *heads(), compiled=compile_whole(SPELLINGS["library"], options={"verify": True})
    )
    assert "cannot check" not in caplog.text


@pytest.mark.parametrize("shift", [-3e38, -1e9, 200, 1e12])
def test_scores_far_from_zero_keep_their_weights(shift, device):
    def fn(q, k, v, bias):
        return ((q @ k.mT).float() + bias).softmax(-1).to(v.dtype) @ v

    q, k, v = heads(keys=300, dtype=torch.bfloat16, device=device)
    bias = shift * (torch.arange(40, device=device)[:, None] % 2)
    torch.testing.assert_close(compile_whole(fn)(q, k, v, bias), fn(q, k, v, bias), atol=2**-6, rtol=2**-7)


def test_masked_keys_are_not_read(device):
    q, k, v = heads(keys=1024, device=device)
    expected = causal(q, k, v)
    k[:, :, 512:] = v[:, :, 512:] = math.nan
    torch.testing.assert_close(compile_whole(causal)(q, k, v), expected)


def test_nothing_is_stored_for_each_score(device):
    q = torch.randn(1, 2, 4096, 16, device=device)
    report = fusile.explain(lambda q: causal(causal(q, q, q), q, q), q)
    assert [kernel.schedule for kernel in report.kernels] == ["attention"] * 2
    assert max(kernel.bytes for kernel in report.kernels) <= 4 * q.nbytes


def with_statistics(q, k, v, hidden):
    scores = (q @ k.mT).masked_fill(hidden, -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1), scores.amax(-1)


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_the_log_sum_exp_and_the_largest_score_come_from_the_same_kernel(seed, device):
    q, k, v = heads(keys=300, device=device)
    hidden = ((torch.arange(300) > 100) | (torch.arange(40)[:, None] == 17)).to(device)
    assert schedules_of(with_statistics, q, k, v, hidden).count("attention") == 1
    q, k = q.round(), k.round()
    q[0, 0, 3, 1], k[0, 1, 20, 2] = math.nan, math.inf
    compiled = torch.compile(with_statistics, backend=Backend(Debug(seed, "attention")))
    assert_like_eager(with_statistics, q, k, v, hidden, compiled=compiled)


@pytest.mark.parametrize(
    "between",
    [lambda p, gap: p.masked_fill(gap < 0, 0), lambda p, gap: p * (gap % 3), lambda p, gap: p.square()],
    ids=["zeroed", "scaled", "squared"],
)
def test_work_on_the_weights_takes_a_second_pass(between):
    def fn(q, k, v):
        return between((q @ k.mT / 4).masked_fill(distance(q, k) < 3, -math.inf).softmax(-1), distance(q, k) - 3) @ v

    schedules = schedules_of(fn, *heads(), options=GENERATED)
    assert schedules.count("attention") == 2 and "matmul" not in schedules
    assert_like_eager(fn, *heads(), compiled=compile_whole(fn, options=GENERATED))


POSITION_MASKS = {
    "window": lambda i, j, data: (i - j).abs() > 20,
    "documents": lambda i, j, data: (data[i] != data[j]) | (j > i),
    "chunks": lambda i, j, data: ~((i // 100 == j // 100) | (j < 4)),
    "prefix": lambda i, j, data: j > torch.maximum(i, data[-1] * 50),
    "a triangle": lambda i, j, data: torch.ones(len(i), len(j), dtype=torch.bool, device=i.device).tril(-9),
    "a difference that wraps": lambda i, j, data: (i - j).to(torch.int8) < 0,
    "a sum that wraps": lambda i, j, data: (i + (2**63 - 400)) + j < 0,
}


@pytest.mark.parametrize("seed", [None, 2])
@pytest.mark.parametrize("hides", POSITION_MASKS.values(), ids=POSITION_MASKS)
def test_no_block_that_is_seen_is_proven_hidden(hides, seed, device):
    def fn(q, k, v, data):
        position = torch.arange(q.size(-2), device=device)
        return (q @ k.mT / 4).masked_fill(hides(position[:, None], position, data), -math.inf).softmax(-1) @ v

    compiled = torch.compile(fn, backend=Backend(Debug(seed, "attention")))
    data = torch.arange(700, device=device) // 160
    assert_like_eager(fn, *heads(700, 700, count=1, device=device), data, compiled=compiled)
    if device == "cuda":
        factors = heads(700, 700, 64, count=32, dtype=torch.bfloat16, device=device)
        assert_about_as_accurate_as_eager(compiled, fn, *factors, data)


@pytest.mark.parametrize("past", [0, 5])
def test_positions_after_a_cache_look_documents_up_without_a_kernel_of_their_own(past, device):
    def fn(q, k, v, document):
        i, j = torch.arange(q.size(-2), device=device)[:, None] + past, torch.arange(k.size(-2), device=device) + 0
        return F.scaled_dot_product_attention(q, k, v, (j <= i) & (document[i] == document[j]))

    arguments = *heads(300, 300 + past, device=device), torch.arange(300 + past, device=device) // 90
    (kernel,) = fusile.explain(fn, *arguments, options=GENERATED).kernels
    assert kernel.schedule == "attention"
    assert_like_eager(fn, *arguments, compiled=compile_whole(fn, options=GENERATED))
    with pytest.raises(IndexError):
        compile_whole(lambda document: document[torch.arange(300) + 1])(torch.arange(300))


@pytest.mark.parametrize("filled", [0, 1, 700, 4000])
def test_a_few_queries_share_out_their_keys(filled, device):
    def fn(q, k, v, count):
        return (q @ k.mT).masked_fill(torch.arange(len(k), device=device) >= count, -1e4).softmax(-1) @ v

    factors = torch.randn(3, 32) / 4, torch.randn(4000, 32), torch.randn(4000, 24), torch.tensor(filled)
    factors = [x.to(device) for x in factors]
    assert schedules_of(fn, *factors) == ["attention"]
    assert_like_eager(fn, *factors)


MODULE_MASKS = {
    "none": {},
    "padding": {"key_padding_mask": torch.arange(50) >= torch.tensor([[20], [50]])},
    "causal": {"mask": torch.full((50, 50), -math.inf).triu(1)},
    "both": {"mask": torch.ones(50, 50).triu(1) > 0, "key_padding_mask": torch.arange(50) >= torch.tensor([[20], [1]])},
}


@torch.no_grad()
@pytest.mark.parametrize("masks", MODULE_MASKS.values(), ids=MODULE_MASKS)
@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}], ids=["plain", "norms first"])
def test_pytorchs_modules_are_fused(settings, masks):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, **settings).eval()
    for parameter in layer.parameters():
        parameter.add_(torch.randn_like(parameter) / 20)
    mask, padding = masks.get("mask"), masks.get("key_padding_mask")

    def fn(x):
        return layer(x, mask, padding), layer.self_attn(x, x, x, key_padding_mask=padding, attn_mask=mask)[0]

    x = torch.randn(2, 50, 64)
    assert schedules_of(fn, x).count("attention") == 2
    torch.testing.assert_close(compile_whole(fn)(x), fn(x))


def test_the_library_can_be_asked_for():
    report = fusile.explain(SPELLINGS["library"], *heads(), options={"matmul": "aten"})
    assert report.fallbacks == ["aten._scaled_dot_product_flash_attention_for_cpu.default"]
