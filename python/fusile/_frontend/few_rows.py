"""A product of a few rows has a schedule of its own, which is slow on many. So if their number is symbolic and the
example has few, the graph is compiled for few, and again if a call has more. That needs no guard."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from fusile._pytorch import Run
from fusile._pytorch.calls import operators
from fusile._pytorch.sizes import example_of, is_known

_QUANTISED = "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _int_mm _scaled_mm"
_PRODUCTS = frozenset(operators(f"mm addmm bmm baddbmm {_QUANTISED}"))
_MAX_ROWS = 32
# A smaller weight is not worth compiling twice.
_MIN_WEIGHT_ELEMENTS = 1 << 16


def compile_by_rows(graph: fx.Graph, build: Callable[[Mapping[object, int]], Run]) -> Run:
    """`build` compiles the graph, given upper bounds of some of its symbols."""
    inputs = enumerate(node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    sizes = {size.node.expr: (position, size) for position, size in inputs if isinstance(size, torch.SymInt)}
    for node in graph.nodes if sizes else ():
        if node.target not in _PRODUCTS or not isinstance(rows := node.meta["val"].size(-2), torch.SymInt):
            continue
        symbols = sorted(rows.node.expr.free_symbols, key=str)
        if not set(symbols) <= set(sizes) or example_of(rows) > _MAX_ROWS or is_known(rows <= _MAX_ROWS):
            continue
        if any(example_of(each.meta["val"].numel()) >= _MIN_WEIGHT_ELEMENTS for each in node.all_input_nodes):
            bounds = {symbol: example_of(sizes[symbol][1]) for symbol in symbols}
            # The symbols grow in turns, for as long as the rows stay few.
            for symbol in symbols * _MAX_ROWS:
                bounds[symbol] += bool(rows.node.expr.subs({**bounds, symbol: bounds[symbol] + 1}) <= _MAX_ROWS)
            by_position = [(sizes[symbol][0], bound) for symbol, bound in bounds.items()]
            return _choosing(by_position, build(bounds), functools.cache(lambda: build({})))
    return build({})


def _choosing(bounds: list[tuple[int, int]], for_few: Run, for_any: Callable[[], Run]) -> Run:
    def run(arguments: list[Any]) -> object:
        return (for_few if all(arguments[position] <= bound for position, bound in bounds) else for_any())(arguments)

    vars(run)["_boxed_call"] = True
    return run
