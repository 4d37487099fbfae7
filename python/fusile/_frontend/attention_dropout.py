"""Spells out the GPU libraries' attention with dropout, forward and backward, so that the compiler fuses it.

Both must drop the same weights, so neither can be left to a library alone, and the choice is made while tracing. It is
the same without gradients, since a reentrant checkpoint runs one forward with them and one without.

Each query and each key draws an odd number, and a weight is dropped if the product of those wraps to a low int32. Any
row or column of the mask is then independent, for one multiplication a weight. The numbers reach the backward in place
of the library's seed and offset. Everything else is as in src/frontend/aten/attention.cpp.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fusile._pytorch.calls import named_arguments, operators
from fusile._pytorch.sizes import is_known
from fusile._pytorch.tracing import empty_results

aten = torch.ops.aten

_MAX_HEAD_SIZE = 128
# The libraries scale scores by log2(e), so below this a mask is minus infinity to them.
_LOWEST = torch.finfo(torch.float32).min / math.log2(math.e)
# PyTorch may hand cuDNN the least float16 for a false in a bool mask. The compiler skips a score of _MASKED or less.
_ABOVE_STAND_IN, _MASKED = -65000, -5000


@dataclass
class _Attention:
    """Its fields are named as the operators' parameters."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_bias: torch.Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None

    @classmethod
    def of(cls, named: dict[str, Any]) -> "_Attention":
        return cls(*map(named.get, cls.__dataclass_fields__))  # type: ignore[arg-type]

    def can_be_spelled(self) -> bool:
        # The libraries disagree about where the diagonal starts.
        has_one_diagonal = not self.is_causal or is_known(self.query.size(2) == self.key.size(2))
        is_plain = not self.query.is_nested and is_known(self.query.size(0) == self.key.size(0))
        return isinstance(self.dropout_p, float) and 0 < self.dropout_p < 1 and is_plain and has_one_diagonal

    def beats_library(self) -> bool:
        is_narrow = self.query.element_size() == 2 and is_known(self.query.size(3) <= _MAX_HEAD_SIZE)
        return is_narrow and self.attn_bias is not None

    def for_each_head(self, x: torch.Tensor) -> torch.Tensor:
        return x.unsqueeze(2).expand(-1, -1, self.query.size(1) // x.size(1), -1, -1).flatten(1, 2)

    def of_groups(self, gradient: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(gradient, 1, (like.size(1), -1)).sum(2)

    def scaled(self, x: torch.Tensor) -> torch.Tensor:
        return x * (1 / torch.sym_sqrt(self.query.size(3)) if self.scale is None else self.scale)

    def scores(self) -> torch.Tensor:
        scores = self.scaled(self.query.float() @ self.for_each_head(self.key).float().mT)
        if self.is_causal:
            position = torch.arange(scores.size(3), device=scores.device)
            scores = scores.masked_fill(position > position.unsqueeze(1), -math.inf)
        if (mask := self.attn_bias) is None:
            return scores
        scores = scores + (mask if mask.dtype == torch.float16 else mask.masked_fill(mask < _LOWEST, -math.inf))
        return torch.where(mask < _ABOVE_STAND_IN, torch.minimum(scores, scores.new_full((), _MASKED)), scores)

    def dropped(self, x: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        is_kept = rows.unsqueeze(3) * columns.unsqueeze(2) >= int(self.dropout_p * 2**32) - 2**31
        return torch.where(is_kept, x * (1 / (1 - self.dropout_p)), 0)


def _odd_numbers(*sizes: int, device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, sizes, dtype=torch.int32, device=device) | 1


def _forward(attention: _Attention, like: list[Any]) -> tuple[object, ...]:
    scores = attention.scores()
    rows, columns = (_odd_numbers(*scores.shape[:2], count, device=scores.device) for count in scores.shape[2:])
    # A log-sum-exp alone would lose the total beside a huge score.
    largest = scores.amax(3, keepdim=True)
    shift = largest.masked_fill(largest == -math.inf, 0)
    powers = (scores - shift).exp()
    total = powers.sum(3, keepdim=True).masked_fill(largest == -math.inf, 1)
    weights = attention.dropped(powers * total.reciprocal(), rows, columns).to(attention.value.dtype)
    result = aten.copy(like[0], weights @ attention.for_each_head(attention.value))
    padding = (0, like[1].size(2) - scores.size(2))
    log_sum_exp = aten.constant_pad_nd((shift + total.log()).squeeze(3), padding, math.inf).view(like[1].shape)
    middle, end = (like[2:6], like[8:]) if len(like) > 4 else ((), ())
    return result, log_sum_exp, *middle, rows, columns, *end


def _backward(attention: _Attention, named: dict[str, Any], like: list[Any]) -> tuple[object, ...]:
    gradient = named["grad_out" if "grad_out" in named else "grad_out_"]
    draws = named["philox_seed"], named["philox_offset"]
    keys, values = map(attention.for_each_head, (attention.key, attention.value))
    weights = (attention.scores() - named["logsumexp"].flatten(2).narrow(2, 0, gradient.size(2)).unsqueeze(3)).exp()
    of_weights = attention.dropped(gradient.float() @ values.float().mT, *draws)
    of_scores = weights * (of_weights - (gradient.float() * named["out"]).sum(3, keepdim=True))
    of_products = attention.scaled(of_scores).to(keys.dtype)
    gradients = (
        of_products @ keys,
        attention.of_groups(of_products.mT @ attention.query, attention.key),
        attention.of_groups(attention.dropped(weights, *draws).to(values.dtype).mT @ gradient, attention.value),
        of_scores,
    )
    return tuple(None if empty is None else aten.copy(empty, x) for empty, x in zip(like, gradients, strict=False))


def _decompose(op: Any, is_wanted: bool, *arguments: Any, **keywords: Any) -> object:
    named = named_arguments(op, arguments, keywords)
    attention = _Attention.of(named)
    if "philox_seed" in named:
        # The libraries' own seeds have 64 bits.
        if named["philox_seed"].dtype == torch.int32:
            return _backward(attention, named, empty_results(op, arguments, keywords))
    elif attention.can_be_spelled() and not named.get("return_debug_mask") and (is_wanted or attention.beats_library()):
        return _forward(attention, empty_results(op, arguments, keywords))
    return NotImplemented


def decompositions(matmul: str) -> dict[Any, Callable[..., object]]:
    libraries = ("flash", "efficient", "cudnn") if matmul != "aten" else ()
    names = [f"_scaled_dot_product_{each}_attention{suffix}" for each in libraries for suffix in ("", "_backward")]
    return {op: functools.partial(_decompose, op, matmul == "generated") for op in operators(" ".join(names))}
