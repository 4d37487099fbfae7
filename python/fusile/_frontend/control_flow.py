"""Branches and loops. Each body is compiled as a graph of its own, and a short function here calls it.

A body is compiled for the strides that it was traced with. So the graph around it hands its operands over in those, and
a loop's body gives each carried tensor the strides that it came in with.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusile._frontend.graph_pass import trace_again
from fusile._pytorch import higher_order
from fusile._pytorch.higher_order import body_at
from fusile._pytorch.retracing import copy_of, differ_only_in_layout, insert_call, lie_alike, tracing_like, values_of

_Body = Callable[[list[Any]], Any]
_Operands = Sequence[Any]
# An operand, with a tensor that it is to be laid out as, if it is not already.
_Promised = tuple[Any, torch.Tensor | None]


class Control(NamedTuple):
    """`run` takes the compiled bodies, and then each group of operands."""

    run: Callable[..., object]
    bodies: list[fx.GraphModule]
    groups: list[list[_Promised]]


class _MismatchError(Exception):
    """A body was traced with other sizes than its operands have."""


def cond(if_true: _Body, if_false: _Body, predicate: _Operands, operands: _Operands) -> object:
    return (if_true if predicate[0] else if_false)(list(operands))


def region(body: _Body, operands: _Operands) -> object:
    return body(list(operands))


def while_loop(test: _Body, body: _Body, carried: _Operands, others: _Operands) -> object:
    initial = carried
    while test([*carried, *others])[0]:
        carried = body([*carried, *others])
    return carried if carried is not initial else [_cloned(each) for each in initial]


def stacking_while_loop(test: _Body, body: _Body, carried: _Operands, others: _Operands) -> object:
    """Keeps what each turn gives, for the backward."""
    turns = []
    while test([*carried, *others])[0]:
        turns.append(carried := body([*carried, *others]))
    return _stacked(turns or [carried])


def scan(body: _Body, carried: _Operands, sequences: _Operands, others: _Operands) -> object:
    if len(sequences[0]) == 0:
        return higher_order.eager_scan(lambda *operands: body(list(operands)), carried, sequences, 0, others)
    count, turns = len(carried), []
    for items in zip(*(sequence.unbind() for sequence in sequences), strict=False):
        results = body([*carried, *items, *others])
        carried = results[:count]
        turns.append(results[count:])
    return [*carried, *_stacked(turns)]


def associative_scan(body: _Body, sequences: _Operands, others: _Operands) -> object:
    def combine(*halves: torch.Tensor) -> object:
        return body([*(half.contiguous() for half in halves), *others])

    return [
        _cloned(each) if len(each) < 2 else each for each in higher_order.eager_associative_scan(combine, sequences)
    ]


def _cloned(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _stacked(turns: Sequence[_Operands]) -> list[object]:
    return [
        torch.stack(items) if isinstance(items[0], torch.Tensor) else items[0] for items in zip(*turns, strict=True)
    ]


def control_at(module: fx.GraphModule, node: fx.Node) -> Control | None:
    """Nothing for any other operator, or where the bodies are left to eager."""
    plan = _PLANS.get(node.target)
    if plan is not None and not any(node.kwargs.values()):
        with contextlib.suppress(_MismatchError):
            return plan(node.target, lambda attribute: _with_tuple(body_at(module, attribute)), *node.args)
    return None


def _with_tuple(body: fx.GraphModule) -> fx.GraphModule:
    """A copy that returns a tuple."""
    body = copy_of(body)
    output = body.graph.output_node()
    output.args = (tuple(results) if isinstance(results := output.args[0], list | tuple) else (results,),)
    return body


def _inputs_of(body: fx.GraphModule) -> list[Any]:
    return values_of(body.graph.find_nodes(op="placeholder"))


def _as_traced(operands: _Operands, traced: Sequence[Any]) -> list[_Promised]:
    promised: list[_Promised] = []
    for operand, given, wanted in zip(operands, values_of(operands), traced, strict=True):
        if not isinstance(wanted, torch.Tensor) or lie_alike(given, wanted):
            promised.append((operand, None))
            continue
        with tracing_like([wanted]):
            fresh = torch.empty_like(wanted)
        # A tensor that kernels cannot hold cannot be laid out anew either.
        if not differ_only_in_layout(given, wanted) or not lie_alike(fresh, wanted) or wanted.is_complex():
            raise _MismatchError
        promised.append((operand, fresh))
    return promised


def _agreeing(first: fx.GraphModule, second: fx.GraphModule) -> list[fx.GraphModule]:
    pairs = zip(_inputs_of(first), _inputs_of(second), strict=True)
    if not all(lie_alike(one, other) for one, other in pairs if isinstance(other, torch.Tensor)):
        raise _MismatchError
    return [first, second]


def _carrying(body: fx.GraphModule, count: int) -> fx.GraphModule:
    """Its first `count` results are its first inputs in the next turn."""
    output: Any = body.graph.output_node()
    results = list(output.args[0])
    for position, carried in enumerate(body.graph.find_nodes(op="placeholder")[:count]):
        if _as_traced([results[position]], values_of([carried]))[0][1] is not None:
            results[position] = insert_call(output, torch.ops.aten.copy.default, carried, results[position])
    output.args = (tuple(results),)
    return body


def _plan_cond(_: object, load: Any, predicate: object, if_true: object, if_false: object, operands: Any) -> Control:
    bodies = _agreeing(load(if_true), load(if_false))
    return Control(cond, bodies, [[(predicate, None)], _as_traced(operands, _inputs_of(bodies[0]))])


def _plan_region(_: object, load: Any, attribute: object, _identifier: str, *operands: object) -> Control:
    body = load(attribute)
    return Control(region, [body], [_as_traced(operands, _inputs_of(body))])


def _plan_while(op: object, load: Any, test: object, body: object, carried: Any, others: Any) -> Control:
    bodies = _agreeing(load(test), _carrying(load(body), count := len(carried)))
    promised = _as_traced([*carried, *others], _inputs_of(bodies[1]))
    run = while_loop if op is higher_order.WHILE else stacking_while_loop
    return Control(run, bodies, [promised[:count], promised[count:]])


def _plan_scan(_: object, load: Any, attribute: object, carried: Any, sequences: Any, others: Any) -> Control:
    body = _carrying(load(attribute), first := len(carried))
    traced, end = _inputs_of(body), first + len(sequences)
    stacks = []
    for sequence, item in zip(values_of(sequences), traced[first:end], strict=True):
        with tracing_like([sequence]):
            stack = sequence.new_empty(sequence.shape)
            stacks.append(sequence if lie_alike(_item_of(sequence), item) else stack)
            if not lie_alike(_item_of(stacks[-1]), item):
                raise _MismatchError
    promised = _as_traced([*carried, *sequences, *others], [*traced[:first], *stacks, *traced[end:]])
    return Control(scan, [body], [promised[:first], promised[first:end], promised[end:]])


def _item_of(sequence: torch.Tensor) -> torch.Tensor:
    return sequence.new_empty_strided(sequence.shape[1:], sequence.stride()[1:])


def _plan_associative_scan(_: object, load: Any, attribute: object, sequences: Any, others: Any) -> Control:
    """The body was traced for one pair of items, and is compiled for any number of them."""
    body, values = load(attribute), values_of(sequences)
    length = higher_order.unknown_length(values[0])
    with tracing_like(values):
        halves = [value.new_empty([length, *value.shape[1:]]) for value in values * 2]
    for node, value in zip(body.graph.find_nodes(op="placeholder"), [*halves, *values_of(others)], strict=True):
        node.meta["val"] = value
    trace_again(body, tracing_like(values))
    return Control(associative_scan, [body], [[(each, None) for each in group] for group in (sequences, others)])


_PLANS: dict[object, Callable[..., Control]] = {
    higher_order.COND: _plan_cond,
    higher_order.REGION: _plan_region,
    higher_order.WHILE: _plan_while,
    higher_order.STACKING_WHILE: _plan_while,
    higher_order.SCAN: _plan_scan,
    higher_order.MAP: lambda op, load, body, sequences, others: _plan_scan(op, load, body, [], sequences, others),
    higher_order.ASSOCIATIVE_SCAN: _plan_associative_scan,
}
