"""Attention whose softmax is written by hand, or takes more than one product, stores no scores either."""

import math

import pytest
import torch

from attention import (
    GENERATED,
    Recorder,
    assert_about_as_accurate_as_eager,
    assert_gradients_are_about_as_accurate_as_eager,
    by_hand,
    distance,
    heads,
    with_gradients,
)
from eager import compile_whole


def scores(q, k):
    return (q @ k.mT / 4).masked_fill(distance(q, k) < -3, -math.inf)


def with_sinks(q, k, v):
    both = torch.cat([scores(q, k), v[:1, :, :1, :1].expand(*q.shape[:-1], 1)], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def joined(q, k):
    return torch.cat([q @ k[:, :, :30].mT / 4, scores(q.flip(-1), k[:, :, 30:])], -1).softmax(-1)


def divided_last(q, k, v):
    x = scores(q, k)
    powers = (x - x.amax(-1, keepdim=True).detach()).exp()
    return powers @ v / powers.sum(-1, keepdim=True)


def between_heads(q, k, v):
    first, second = scores(q, k).softmax(-1).chunk(2, 1)
    return (first - 0.3 * second) @ v[:, :1]


VARIANTS = {
    "by hand": lambda q, k, v: by_hand(q / 4, k, v),
    "divided last": divided_last,
    "log-sum-exp": lambda q, k, v: ((x := scores(q, k)) - x.logsumexp(-1, keepdim=True)).exp() @ v,
    "log-softmax": lambda q, k, v: scores(q, k).log_softmax(-1).exp() @ v,
    "two products": lambda q, k, v: (scores(q, k) + q[..., :5].sin() @ k[:, :1, :, :5].mT).softmax(-1) @ v,
    "sinks": with_sinks,
    "joined keys": lambda q, k, v: (p := joined(q, k))[..., :30] @ v[:, :, :30] + p[..., 30:] @ v[:, :, 30:],
    "differential": lambda q, k, v: (scores(q, k).softmax(-1) - 0.3 * scores(q.flip(-1), k).softmax(-1)) @ v,
}


def assert_stores_no_scores(backend):
    assert "attention" in backend.steps and not [step for step in backend.steps if "mm" in step or step == "matmul"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fn", VARIANTS.values(), ids=VARIANTS)
def test_training_stores_no_scores(fn, dtype, device):
    backend, factors = Recorder(), heads(dtype=dtype, device=device)
    compiled = torch.compile(fn, backend=backend, options=GENERATED)
    assert_gradients_are_about_as_accurate_as_eager(compiled, fn, *factors)
    assert_stores_no_scores(backend)


def test_joined_scores_may_weigh_all_values_at_once_in_float32(device):
    def fn(q, k, v):
        return joined(q, k) @ v

    backend = Recorder()
    compiled = torch.compile(fn, backend=backend, options=GENERATED)
    assert_gradients_are_about_as_accurate_as_eager(compiled, fn, *heads(device=device))
    assert_stores_no_scores(backend)


def three_products(q, k, v):
    return (scores(q, k) + q[..., :5].sin() @ v[..., :5].mT + q[..., :9].cos() @ k[..., :9].mT).softmax(-1) @ v


@pytest.mark.parametrize("fn", [with_sinks, between_heads, three_products])
def test_inference_stores_no_scores(fn, device):
    backend = Recorder()
    assert_about_as_accurate_as_eager(torch.compile(fn, backend=backend, options=GENERATED), fn, *heads(device=device))
    assert_stores_no_scores(backend)


def test_one_compilation_serves_sinks_at_all_lengths(device):
    backend = Recorder()
    compiled = torch.compile(with_sinks, backend=backend, dynamic=True, options=GENERATED)
    for call, sizes in enumerate([(40, 70), (130, 33)]):
        factors = heads(*sizes, count=3, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            actual = with_gradients(compiled, *factors)
        torch.testing.assert_close(actual, with_gradients(with_sinks, *factors), rtol=1e-4, atol=1e-4)
    assert_stores_no_scores(backend)


def shifted(q, k, dim=-1):
    x = q @ k.mT / 4
    return (x - x.amax(dim, keepdim=True)).exp()


LOOK_ALIKES = {
    "never divided": lambda q, k, v: shifted(q, k) @ v,
    "one more in the total": lambda q, k, v: (e := shifted(q, k)) / (1 + e.sum(-1, keepdim=True)) @ v,
    "a detached total": lambda q, k, v: (e := shifted(q, k)) / e.detach().sum(-1, keepdim=True) @ v,
    "shifted along the queries": lambda q, k, v: (e := shifted(q, k, -2)) / e.sum(-1, keepdim=True) @ v,
    "the total counts too": lambda q, k, v: (e := shifted(q, k)) / (total := e.sum(-1, keepdim=True)) @ v + total,
    "differential between heads": between_heads,
    "joined weights are returned": lambda q, k, v: torch.cat([p := joined(q, k), p @ v], -1),
    "a slice across the joint": lambda q, k, v: joined(q, k)[..., 20:50] @ v[:, :, :30],
}


@pytest.mark.parametrize("fn", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_what_only_looks_like_these_has_eagers_gradients(fn):
    assert_gradients_are_about_as_accurate_as_eager(compile_whole(fn, options=GENERATED), fn, *heads())
