"""Attention as one kernel on the CPU, however it is written."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusile
from eager import assert_like_eager, compile_whole
from fusile._backend import Backend, Debug
from products import laid_out, schedules_of

GENERATED = {"matmul": "generated"}


def heads(queries=40, keys=70, depth=16, features=None, *, count=2, shared=1, dtype=torch.float32):
    shapes = [(count * shared, queries, depth), (count, keys, depth), (count, keys, features or depth)]
    return [torch.randn(2, *shape).to(dtype) for shape in shapes]


def distance(q, k):
    return torch.arange(q.size(-2))[:, None] - torch.arange(k.size(-2))


def causal(q, k, v):
    return (q @ k.mT / 4).masked_fill(distance(q, k) < 0, -math.inf).softmax(-1) @ v


def assert_about_as_accurate_as_eager(compiled, fn, *arguments):
    actual, expected = compiled(*arguments), fn(*arguments)
    exact = fn(*(x.double() if x.is_floating_point() else x for x in arguments))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.isnan(), expected.isnan())
    ours, theirs = ((x.double() - exact).nan_to_num().norm() for x in (actual, expected))
    assert ours <= (4 if actual.dtype == torch.float32 else 1.25) * theirs


def by_hand(q, k, v):
    scores = q @ k.mT
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


def with_addend(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.baddbmm(distance(q, k) / 8, q, k.mT, beta=0.5, alpha=0.25).softmax(2), v)


SPELLINGS = {
    "causal": causal,
    "by hand": by_hand,
    "with an addend": with_addend,
    "einsum": lambda q, k, v: torch.einsum("bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", q, k).softmax(3), v),
    "transposed": lambda q, k, v: v.mT @ (k @ q.mT).softmax(-2),
    "shared keys": lambda q, k, v: (q @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "repeated heads": lambda q, k, v: causal(q, *(x[:, :1].repeat_interleave(2, 1) for x in (k, v))),
    "capped": lambda q, k, v: (5 * torch.tanh(q @ k.mT / 5)).softmax(-1) @ v,
    "a table": lambda q, k, v: (q @ k.mT + v[0, 0, 0][distance(q, k).clamp(-8, 7)]).softmax(-1) @ v,
    "one query": lambda q, k, v: (q[:, :, :1] @ k.mT).softmax(-1) @ v,
    "one feature": lambda q, k, v: (q @ k.mT).softmax(-1) @ v[..., :1],
    "an epilogue": lambda q, k, v: (causal(q, k, v) * q.sigmoid()).transpose(1, 2).flatten(2),
    "library": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "library, masked": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, distance(q, k) > 3, scale=0.3),
    "library, grouped": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True),
    "library, three dimensions": lambda q, k, v: F.scaled_dot_product_attention(q[0], k[0], v[0]),
    "flex": lambda q, k, v: flex_attention(q, k, v, lambda score, b, h, i, j: score - (i - j).abs() / (h + 2)),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("fn", SPELLINGS.values(), ids=SPELLINGS)
def test_any_spelling_is_one_kernel(fn):
    schedules = schedules_of(fn, *heads(), options=GENERATED)
    assert schedules.count("attention") == 1 and "matmul" not in schedules
    torch.compiler.reset()
    assert_like_eager(fn, *heads(), compiled=compile_whole(fn, options=GENERATED))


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


def random_attention(dice):
    scale, width = dice.choice([0.125, 0.3]), dice.choice([3, 40])
    mask = dice.choice(
        [
            lambda gap, data: gap > 1000,
            lambda gap, data: gap < 0,
            lambda gap, data: gap.abs() >= width,
            lambda gap, data: data,
            lambda gap, data: data[:1] | (gap < -width),
        ]
    )
    hide = dice.choice(
        [
            lambda x, hidden: x.masked_fill(hidden, -math.inf),
            lambda x, hidden: torch.where(hidden, -1e4, x),
            lambda x, hidden: x + torch.zeros_like(hidden, dtype=x.dtype).masked_fill(hidden, -math.inf),
        ]
    )
    modify = dice.choice([lambda x, gap: x, lambda x, gap: x.tanh() * 3, lambda x, gap: x - gap.to(x.dtype) / 16])

    def fn(q, k, v, data):
        k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
        return hide(modify(q @ k.mT * scale, distance(q, k)), mask(distance(q, k), data)).softmax(-1) @ v

    return fn


@pytest.mark.parametrize("seed", range(40))
def test_any_schedule_is_about_as_accurate_as_eager(seed):
    dice = random.Random(seed)
    queries, keys = dice.choice([1, 7, 32, 75]), dice.choice([2, 31, 64, 130, 301])
    dtype = dice.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16])
    widths = dice.choice([2, 9, 32, 72]), dice.choice([3, 16, 40, 128])
    factors = heads(queries, keys, *widths, shared=dice.choice([1, 3]), dtype=dtype)
    # Runs of hidden keys, which may be a whole row.
    data = (torch.arange(keys) - dice.randrange(keys)).abs() < torch.randint(keys // 2, keys + 1, (queries, 1))
    fn = random_attention(dice)
    compiled = torch.compile(fn, backend=Backend(Debug(seed if seed % 4 else None, "attention")), options=GENERATED)
    assert_about_as_accurate_as_eager(compiled, fn, *(laid_out(x, dice).to(dtype) for x in factors), data)


@pytest.mark.parametrize("fn", [causal, SPELLINGS["library"], SPELLINGS["library, grouped"]])
def test_one_kernel_serves_all_sizes(fn):
    compiled = compile_whole(fn, dynamic=True, options=GENERATED)
    compiled(*heads(40, 70, 16, count=3))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in [(2, 2, 2), (300, 5, 16), (33, 700, 24), (64, 64, 80)]:
            assert_like_eager(fn, *heads(*sizes, count=3), compiled=compiled)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo().min, -1e4])
def test_a_query_that_sees_no_key_gets_what_eager_gives(fill):
    def fn(q, k, v, hidden):
        added = torch.zeros(hidden.shape).masked_fill(hidden, fill)
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v, F.scaled_dot_product_attention(q, k, v, added)

    hidden = (torch.arange(600) > 100) | (torch.arange(40)[:, None] == 17)
    q, k, v = heads(keys=600)
    assert_like_eager(fn, q.round(), k.round(), v, hidden)


@pytest.mark.parametrize("seed", [None, *range(1, 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_what_a_query_sees_of_nans_and_infinities_shows(poison, dtype, seed):
    def fn(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    q, k, v = heads(keys=300, dtype=dtype)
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


def test_a_mean_of_huge_values_is_finite():
    q, k, v = heads()
    assert_like_eager(causal, q * 0, k, v * 0 + 3e37)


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


def test_masked_keys_are_not_read():
    q, k, v = heads(keys=1024)
    expected = causal(q, k, v)
    k[:, :, 512:] = v[:, :, 512:] = math.nan
    torch.testing.assert_close(compile_whole(causal)(q, k, v), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_takes_block_masks_captured_tensors_and_groups():
    document, slopes = torch.arange(200) // 70, torch.rand(4)
    blocks = create_block_mask(lambda b, h, i, j: (i > j) & (document[i] == document[j]), None, None, 200, 200, "cpu")

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x - slopes[h] * (i - j), blocks, enable_gqa=True)

    factors = heads(200, 200, shared=2)
    assert "attention" in schedules_of(fn, *factors)
    assert_like_eager(fn, *factors)


def test_nothing_is_stored_for_each_score():
    q = torch.randn(1, 2, 4096, 16)
    report = fusile.explain(lambda q: causal(causal(q, q, q), q, q), q)
    assert [kernel.schedule for kernel in report.kernels] == ["attention"] * 2
    assert max(kernel.bytes for kernel in report.kernels) <= 4 * q.nbytes


@pytest.mark.parametrize("fn", [causal, SPELLINGS["library"]])
def test_training_keeps_what_its_backward_needs(fn):
    factors = [x.requires_grad_() for x in heads()]
    actual, expected = (torch.autograd.grad(run(*factors).square().sum(), factors) for run in (compile_whole(fn), fn))
    torch.testing.assert_close(actual, expected)


def test_the_library_can_be_asked_for():
    report = fusile.explain(SPELLINGS["library"], *heads(), options={"matmul": "aten"})
    assert report.fallbacks == ["aten._scaled_dot_product_flash_attention_for_cpu.default"]
