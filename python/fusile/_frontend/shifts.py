"""Removes the gradient of the maximum that a softmax by hand subtracts.

It is zero but for rounding. Computing it would compare the scores with their maximum, and so need them stored.
"""

import operator
from typing import Any

import torch
from torch import fx

from fusile._frontend.recomputing import COPIES, forward_users
from fusile._frontend.softmax import LOG_SOFTMAX, SAFE_SOFTMAX, SOFTMAX, replace_by_rounding
from fusile._pytorch.calls import operators
from fusile._pytorch.partition import is_in_backward, with_views

aten = torch.ops.aten

MAXIMA = frozenset(operators("amax max.dim"))
_PASSED = frozenset([*COPIES, *operators("alias detach"), operator.getitem])


def _readers(node: fx.Node) -> list[fx.Node]:
    """In the forward, past its copies. An alias that autograd saves has none."""
    return [each for user in forward_users(node) for each in (_readers(user) if user.target in _PASSED else [user])]


def _dim_of(node: fx.Node) -> int | None:
    """The one that a softmax runs along, or that a reduction keeps with a size of one."""
    x, *rest = node.args
    if node.target not in (SOFTMAX, SAFE_SOFTMAX, LOG_SOFTMAX) and (len(rest) != 2 or not rest[1]):
        return None
    dims: Any = [rest[0]] if isinstance(rest[0], int) else rest[0] or ()
    return dims[0] % max(x.meta["val"].dim(), 1) if len(dims) == 1 else None  # type: ignore[union-attr]


def _ignores_shift(node: fx.Node, dim: int) -> bool:
    """Whether it is a softmax, or the exponential in `powers / powers.sum()`."""
    if node.target is not aten.exp.default:
        return node.target in (SOFTMAX, SAFE_SOFTMAX, LOG_SOFTMAX) and _dim_of(node) == dim
    readers = _readers(node)
    totals = [each for each in readers if each.target is aten.sum.dim_IntList and _dim_of(each) == dim]
    ratios = [each for total in totals for each in _readers(total)]
    is_ratio = (each.target is aten.div.Tensor and each.args[0] is node and each.args[1] in totals for each in ratios)
    # A detached total looks the same in the forward, but only the gradient of a divisor divides the powers again.
    users = (user for view in with_views([node]) for user in view.users if user.args[0] is view)
    again = [user for user in users if user.target is aten.div.Tensor and is_in_backward(user)]
    return all(is_ratio) and {*totals, *ratios} == set(readers) and len(again) == len(ratios)


def _picks(maximum: fx.Node) -> list[fx.Node]:
    """What hands its gradient to the largest elements."""
    if maximum.target is aten.max.dim:
        places = with_views(user for user in maximum.users if user.args[1] == 1)
        return [user for each in places for user in each.users if is_in_backward(user) and user not in places]
    tests = [user for view in with_views([maximum]) for user in view.users if user.target is aten.eq.Tensor]
    users = (user for test in tests if is_in_backward(test) for user in test.users)
    return [user for user in users if user.target is not aten.sum.dim_IntList]


def _is_only_a_shift(maximum: fx.Node) -> bool:
    dim, readers = _dim_of(maximum), _readers(maximum)
    if dim is None or len(readers) != 1 or readers[0].target is not aten.sub.Tensor or readers[0].kwargs:
        return False
    return readers[0].args[0] is maximum.args[0] and all(_ignores_shift(each, dim) for each in _readers(readers[0]))


def drop_gradients(maxima: list[fx.Node]) -> bool:
    """Unless one of them has a gradient that matters. Says whether none is left."""
    picks = {pick: maximum for maximum in maxima for pick in _picks(maximum)}
    are_added = all([user.target for user in pick.users] == [aten.add.Tensor] for pick in picks)
    if not are_added or not all(map(_is_only_a_shift, picks.values())):
        return False
    for pick in picks:
        (total,) = pick.users
        replace_by_rounding(total, next(each for each in total.all_input_nodes if each is not pick))
    return True
