"""Spells a softmax out in a joint graph, so that its backward needs only two numbers of each row to compute it again.

A log-sum-exp would be one number, but loses the total beside a huge element.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from fusile._pytorch.retracing import insert_call

aten = torch.ops.aten
SOFTMAX, SAFE_SOFTMAX, LOG_SOFTMAX = aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default


def _statistics(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    largest = x.amax(dim, keepdim=True)
    return largest, (x - largest).exp().sum(dim, keepdim=True).log()


_library = torch.library.Library("fusile", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("log_softmax_statistics(Tensor x, int dim) -> (Tensor, Tensor)")  # type: ignore[no-untyped-call]
_library.impl("log_softmax_statistics", _statistics, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


def replace_by_rounding(node: fx.Node, wide: fx.Node) -> None:
    """The node stays, with its layout and its views."""
    node.target, node.args = aten._to_copy.default, (wide,)
    node.kwargs = {"dtype": node.meta["val"].dtype, "memory_format": torch.contiguous_format}


def spell_out(softmax: fx.Node) -> list[fx.Node]:
    """Gives what is to be saved."""

    def call(op: Any, *arguments: object) -> fx.Node:
        return insert_call(softmax, op, *arguments)

    dtype, dim = torch.promote_types(softmax.meta["val"].dtype, torch.float32), softmax.args[1]
    x = insert_call(softmax, aten._to_copy.default, softmax.args[0], dtype=dtype)
    if softmax.target is LOG_SOFTMAX:
        both = call(torch.ops.fusile.log_softmax_statistics.default, x, dim)
        largest, log_of_total = (call(operator.getitem, both, position) for position in (0, 1))
        replace_by_rounding(softmax, call(aten.sub.Tensor, call(aten.sub.Tensor, x, largest), log_of_total))
        return [largest, log_of_total]

    largest = call(aten.amax.default, x, [dim], True)
    is_masked = call(aten.eq.Scalar, largest, -math.inf) if softmax.target is SAFE_SOFTMAX else None

    def guarded(node: fx.Node) -> fx.Node:
        return node if is_masked is None else call(aten.masked_fill.Scalar, node, is_masked, 0)

    shift = guarded(largest)
    powers = call(aten.exp.default, call(aten.sub.Tensor, x, shift))
    scale = guarded(call(aten.reciprocal.default, call(aten.sum.dim_IntList, powers, [dim], True)))
    replace_by_rounding(softmax, call(aten.mul.Tensor, powers, scale))
    return [shift, scale]
