"""Attention's backward, which computes the scores again and stores none."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from attention import (
    GENERATED,
    SPELLINGS,
    Recorder,
    assert_gradients_are_about_as_accurate_as_eager,
    causal,
    distance,
    heads,
    peak_bytes,
    random_attention,
    with_gradients,
)
from eager import compile_whole
from fusile._backend import Backend, Debug
from products import laid_out

TRAINABLE = {name: fn for name, fn in SPELLINGS.items() if name != "flex"}


def assert_products_are_all_attention(fn, count):
    backend = Recorder()
    with_gradients(torch.compile(fn, backend=backend, options=GENERATED), *heads())
    assert backend.steps.count("attention") == count
    assert not [step for step in backend.steps if step == "matmul" or step.startswith("aten")]


@pytest.mark.parametrize("fn", TRAINABLE.values(), ids=TRAINABLE)
def test_any_spelling_has_eagers_gradients(fn, device):
    assert_gradients_are_about_as_accurate_as_eager(compile_whole(fn, options=GENERATED), fn, *heads(device=device))


@pytest.mark.parametrize("name", ["causal", "einsum", "capped", "repeated heads", "library", "library, grouped"])
def test_three_kernels_do_all_the_products(name):
    assert_products_are_all_attention(SPELLINGS[name], 3)


@pytest.mark.parametrize("seed", range(20))
def test_any_schedule_has_gradients_about_as_accurate_as_eagers(seed, device):
    dice = random.Random(seed)
    queries, keys = dice.choice([7, 32, 75, 140]), dice.choice([31, 64, 130, 301])
    dtype = dice.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16])
    depth = dice.choice([9, 32, 72])
    factors = heads(queries, keys, depth, dice.choice([3, 40, depth, depth]), shared=dice.choice([1, 3]), dtype=dtype)
    data = (torch.arange(keys) - dice.randrange(keys)).abs() < torch.randint(keys // 4, keys // 2, (queries, 1))
    fn = random_attention(dice)
    compiled = torch.compile(fn, backend=Backend(Debug(seed if seed % 4 else None, "attention")), options=GENERATED)
    assert_gradients_are_about_as_accurate_as_eager(
        compiled, fn, *(laid_out(x, dice).to(device, dtype) for x in factors), data.to(device)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("spelled", [False, True])
def test_a_query_that_sees_no_key_has_eagers_gradients(spelled, fill, dtype, device):
    def fn(q, k, v, hidden):
        added = torch.zeros(hidden.shape, dtype=q.dtype, device=device).masked_fill(hidden, fill)
        return (q @ k.mT / 4 + added).softmax(-1) @ v if spelled else F.scaled_dot_product_attention(q, k, v, added)

    hidden = (torch.arange(300) > 100) | (torch.arange(40)[:, None] == 17)
    assert_gradients_are_about_as_accurate_as_eager(
        compile_whole(fn, options=GENERATED), fn, *heads(keys=300, dtype=dtype, device=device), hidden.to(device)
    )


def test_the_math_backend_may_keep_its_scores_in_16_bits(device):
    def fn(q, k, v):
        return torch.ops.aten._safe_softmax(q @ k.mT / 4, -1) @ v

    factors = heads(dtype=torch.bfloat16, device=device)
    assert_gradients_are_about_as_accurate_as_eager(compile_whole(fn, options=GENERATED), fn, *factors)


TABLES = {
    "by distance": lambda table, gap: table[:, gap.clamp(-8, 7)],
    "for all heads": lambda table, gap: table[0, gap.abs() % 16],
    "heads last": lambda table, gap: F.embedding(gap.clamp(0, 15), table.T).permute(2, 0, 1),
    "with padding": lambda table, gap: F.embedding(gap.clamp(0, 15), table.T, padding_idx=3).permute(2, 0, 1),
    "flattened": lambda table, gap: table.T[gap.clamp(0, 15).view(-1)].view(*gap.shape, -1).permute(2, 0, 1),
}


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("bias", TABLES.values(), ids=TABLES)
def test_a_tables_gradient_is_added_up_without_storing_scores(bias, seed, device):
    def fn(q, k, v, table):
        gap = distance(q, k)
        return (q @ k.mT / 4 + bias(table, gap)).masked_fill(gap < -20, -math.inf).softmax(-1) @ v

    dtype = torch.bfloat16 if seed == 2 else torch.float32
    arguments = [x.to(device, dtype) for x in (*heads(75, 130, count=3), torch.randn(3, 16))]
    backend = Recorder(Debug(seed, "attention"))
    assert_gradients_are_about_as_accurate_as_eager(
        torch.compile(fn, backend=backend, options=GENERATED), fn, *arguments
    )
    assert backend.steps.count("attention") == (5 if seed == 2 else 4)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_that_share_a_bias_add_to_its_table_one_by_one(dtype, is_masked, device):
    def fn(q, k, v, table, padding):
        bias = TABLES["heads last"](table, distance(q, k))
        if is_masked:
            bias = bias + padding.detach()
        for _ in range(3):
            q = (q @ k.mT / 4 + bias).softmax(-1) @ v
        return q + padding.mean()

    arguments = [
        x.to(device, dtype) for x in (*heads(750, 600, count=3), torch.randn(3, 16), torch.randn(2, 1, 1, 600))
    ]
    backend = Recorder()
    assert_gradients_are_about_as_accurate_as_eager(
        torch.compile(fn, backend=backend, options=GENERATED), fn, *arguments
    )
    assert not [step for step in backend.steps if step == "matmul" or step.startswith("aten")]
    assert backend.most_bytes < 2 * 3 * 750 * 600 * dtype.itemsize


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("sizes", [(75, 130), (3, 75, 130), (2, 3, 75, 130)], ids=str)
def test_of_a_bias_for_each_score_only_the_gradient_is_stored(sizes, seed, device):
    def fn(q, k, v, bias):
        return (q @ k.mT / 4 + bias).masked_fill(distance(q, k) < -20, -math.inf).softmax(-1) @ v

    dtype = torch.bfloat16 if seed == 2 else torch.float32
    arguments = [x.to(device, dtype) for x in (*heads(75, 130, count=3), torch.randn(sizes))]
    backend = Recorder(Debug(seed, "attention"))
    assert_gradients_are_about_as_accurate_as_eager(
        torch.compile(fn, backend=backend, options=GENERATED), fn, *arguments
    )
    assert not [step for step in backend.steps if step == "matmul" or step.startswith("aten")]


def test_captured_tensors_get_their_gradients(device):
    def fn(q, k, v, temperature, table):
        return ((q @ k.mT) * temperature + table[distance(q, k).clamp(-8, 7)]).softmax(-1) @ v

    arguments = [x.to(device) for x in (*heads(), torch.rand(2, 1, 1), torch.randn(16))]
    torch.testing.assert_close(
        with_gradients(compile_whole(fn, options=GENERATED), *arguments),
        with_gradients(fn, *arguments),
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.parametrize("dropped", [
    lambda q, k, v: F.dropout((q @ k.mT / 4).masked_fill(distance(q, k) < 0, -math.inf).softmax(-1), 0.3) @ v,
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True),
], ids=["spelled", "library"])  # fmt: skip
def test_dropout_draws_the_same_numbers_again(dropped):
    assert_products_are_all_attention(dropped, 4)
    factors = heads()
    fused, stored = (
        with_gradients(torch.compile(dropped, backend=Backend(), options={"matmul": matmul}), *factors)
        for matmul in ("generated", "aten")
    )
    torch.testing.assert_close(fused, stored)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * -2


LOOK_ALIKES = {
    "a reversed gradient": lambda q, k, v: Reversed.apply((q @ k.mT).softmax(-1)) @ v,
    "two sets of values": lambda q, k, v: (weights := (q @ k.mT).softmax(-1)) @ v + weights @ k,
    "along the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "transposed weights": lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "exchanged heads": lambda q, k, v: (q @ k.mT).softmax(-1).transpose(0, 1) @ v,
    "in groups of keys": lambda q, k, v: (q @ k.mT).unflatten(-1, (2, -1)).softmax(-1).flatten(-2) @ v,
    "squared weights": lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) * weights) @ v,
    "the weights count too": lambda q, k, v: torch.cat([weights := (q @ k.mT).softmax(-1), weights @ v], -1),
    "one tensor for all": lambda q, k, v: causal(q, q, q) + k + v,
    "a checkpoint": lambda q, k, v: checkpoint(lambda q: causal(q, k, v).sin(), q, use_reentrant=False),
}


@pytest.mark.parametrize("fn", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_what_only_looks_like_plain_attention_has_eagers_gradients(fn):
    assert_gradients_are_about_as_accurate_as_eager(compile_whole(fn, options=GENERATED), fn, *heads(32, 32, 8))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rows", [1, 40])
def test_the_result_and_the_mask_may_be_overwritten_before_the_backward(rows, dynamic):
    def fn(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    def gradients(run):
        own = bias.clone()
        result = run(*factors, own.expand(40, 70)).mul_(2)
        own.zero_()
        return torch.autograd.grad(result.sum(), factors)

    factors, bias = [(x / 2).requires_grad_() for x in heads()], torch.randn(rows, 70)
    torch.testing.assert_close(gradients(compile_whole(fn, dynamic=dynamic, options=GENERATED)), gradients(fn))


@pytest.mark.parametrize("fn", [causal, SPELLINGS["library, grouped"]])
def test_one_backward_serves_all_lengths(fn):
    compiled = compile_whole(fn, dynamic=True, options=GENERATED)
    with_gradients(compiled, *heads(40, 70, 16, count=3))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in [(2, 2, 2), (300, 5, 16), (33, 700, 24)]:
            factors = heads(*sizes, count=3)
            torch.testing.assert_close(
                with_gradients(compiled, *factors), with_gradients(fn, *factors), rtol=1e-4, atol=1e-5
            )


def test_no_keys_have_no_gradients():
    factors = heads(keys=0)
    torch.testing.assert_close(
        with_gradients(compile_whole(causal, options=GENERATED), *factors), with_gradients(causal, *factors)
    )


def windowed(q, k, v):
    return (q @ k.mT / 4).masked_fill(distance(q, k).abs() > 100, -math.inf).softmax(-1) @ v


LONG = {
    "spelled": windowed,
    "library": SPELLINGS["library"],
    "a mask of positions": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, distance(q, k).abs() < 50),
    "a mask of documents": lambda q, k, v: F.scaled_dot_product_attention(
        q, k, v, (document := (q[0, 0, :, 0] > 2).cumsum(0)) == document[:, None]
    ),
    "dropout": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, distance(q, k).abs() < 50, dropout_p=0.1),
}


@pytest.mark.parametrize("fn", LONG.values(), ids=LONG)
def test_memory_is_linear_in_the_length(fn, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    factors = [torch.randn(1, 1, 32768, 16, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
    peak = peak_bytes(fn, *factors)
    # Three inputs and a result, and a gradient for each.
    assert factors[0].nbytes < peak <= 2 * 8 * factors[0].nbytes


OPEN = {
    "spelled": windowed,
    "a mask of positions": LONG["a mask of positions"],
    "a table": lambda q, k, v: (q @ k.mT + v[0, 0, 0, :2][distance(q, k).clamp(0, 1)]).softmax(-1) @ v,
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("fn", OPEN.values(), ids=OPEN)
def test_an_open_length_is_not_taken_for_tiny(fn, trains, device):
    factors = heads(3, 5, dtype=torch.bfloat16 if device == "cuda" else torch.float32, device=device)[:2]
    for factor in factors:
        torch._dynamo.mark_dynamic(factor.requires_grad_(trains), 2)
    backend, saved = Recorder(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape[-2:]) or x, lambda x: x):
        result = torch.compile(lambda q, k: fn(q, k, k), backend=backend)(*factors)
    if trains:
        result.sum().backward()
    assert (3, 5) not in saved
    assert "attention" in backend.steps and not [step for step in backend.steps if "mm" in step or step == "matmul"]


def test_weights_that_are_returned_take_memory_for_each_score(device):
    factors = heads(1024, 1024, count=1, device=device)
    assert peak_bytes(lambda q, k, v: torch.cat([(q @ k.mT).softmax(-1), v], -1), *factors) > 2 * 8 * factors[0].nbytes
