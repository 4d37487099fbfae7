"""What the tests of attention share."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

GENERATED = {"matmul": "generated"}


def heads(queries=40, keys=70, depth=16, features=None, *, count=2, shared=1, dtype=torch.float32):
    shapes = [(count * shared, queries, depth), (count, keys, depth), (count, keys, features or depth)]
    return [torch.randn(2, *shape).to(dtype) for shape in shapes]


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
