"""What the tests of attention share."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from fusile._backend import Backend

GENERATED = {"matmul": "generated"}


def heads(queries=40, keys=70, depth=16, features=None, *, count=2, shared=1, dtype=torch.float32, device="cpu"):
    shapes = [(count * shared, queries, depth), (count, keys, depth), (count, keys, features or depth)]
    return [torch.randn(2, *shape).to(device, dtype) for shape in shapes]


def distance(q, k):
    return torch.arange(q.size(-2), device=q.device)[:, None] - torch.arange(k.size(-2), device=q.device)


def causal(q, k, v):
    return (q @ k.mT / 4).masked_fill(distance(q, k) < 0, -math.inf).softmax(-1) @ v


def by_hand(q, k, v):
    scores = q @ k.mT
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


def with_addend(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.baddbmm(distance(q, k).to(q.dtype) / 8, q, k.mT, beta=0.5, alpha=0.25).softmax(2), v)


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
    "two products": lambda q, k, v: (q @ k.mT + q[..., :5].sin() @ v[..., :5].mT).softmax(-1) @ v,
    "one query": lambda q, k, v: (q[:, :, :1] @ k.mT).softmax(-1) @ v,
    "one feature": lambda q, k, v: (q @ k.mT).softmax(-1) @ v[..., :1],
    "an epilogue": lambda q, k, v: (causal(q, k, v) * q.sigmoid()).transpose(1, 2).flatten(2),
    "library": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "library, masked": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, distance(q, k) > 3, scale=0.3),
    "library, grouped": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True),
    "library, three dimensions": lambda q, k, v: F.scaled_dot_product_attention(q[0], k[0], v[0]),
    "flex": lambda q, k, v: flex_attention(q, k, v, lambda score, b, h, i, j: score - (i - j).abs() / (h + 2)),
}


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


def assert_about_as_accurate_as_eager(compiled, fn, *arguments):
    actual, expected = compiled(*arguments), fn(*arguments)
    exact = fn(*(x.double() if x.is_floating_point() else x for x in arguments))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.isnan(), expected.isnan())
    ours, theirs = ((x.double() - exact).nan_to_num().norm() for x in (actual, expected))
    assert ours <= (4 if actual.dtype == torch.float32 else 1.25) * theirs


def with_gradients(run, *arguments, dtype=None):
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x for x in arguments]
    torch.manual_seed(0)
    result = run(*inputs)
    gradient = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(result)
    return result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], gradient)


def assert_gradients_are_about_as_accurate_as_eager(compiled, fn, *arguments):
    results = with_gradients(compiled, *arguments), with_gradients(fn, *arguments)
    for actual, expected, exact in zip(*results, with_gradients(fn, *arguments, dtype=torch.float64), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(actual.isnan(), expected.isnan())
        ours, theirs = ((x.double() - exact).nan_to_num().norm() for x in (actual, expected))
        assert ours <= (4 if actual.dtype == torch.float32 else 1.5) * theirs


class Recorder(Backend):
    def __init__(self, debug=None):
        super().__init__(debug)
        self.steps = []
        self.most_bytes = 0

    def _adopt(self, module, function, seconds):
        self.steps += [step.get("schedule") or step["ops"][0] for step in function.steps if step["ops"]]
        self.most_bytes = max([self.most_bytes, *(step["bytes"] for step in function.steps)])
        return function


def peak_bytes(fn, *arguments):
    """Of a training step. The CPU's temporaries lie in a pool, so there it is the most that one step touches."""
    backend = Recorder()
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    with_gradients(compiled, *arguments)
    if arguments[0].is_cpu:
        return backend.most_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradients(compiled, *arguments)
    return torch.cuda.max_memory_allocated() - before
