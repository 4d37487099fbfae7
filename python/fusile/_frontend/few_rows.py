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

_QUANTISED = "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _scaled_mm"
_PRODUCTS = frozenset(operators(f"mm addmm bmm baddbmm {_QUANTISED}"))
_MAX_ROWS = 32
# A smaller weight is not worth compiling twice.
_MIN_WEIGHT_ELEMENTS = 1 << 16


def compile_by_rows(graph: fx.Graph, build: Callable[[Mapping[object, int]], Run]) -> Run:
    """`build` compiles the graph, given upper bounds of some of its symbols."""
    inputs = enumerate(node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    positions = {size.node.expr: position for position, size in inputs if isinstance(size, torch.SymInt)}
    for node in graph.nodes if positions else ():
        if node.target not in _PRODUCTS or not isinstance(rows := node.meta["val"].size(-2), torch.SymInt):
            continue
        factor, symbol = rows.node.expr.as_coeff_Mul()
        is_large = any(is_known(each.meta["val"].numel() >= _MIN_WEIGHT_ELEMENTS) for each in node.all_input_nodes)
        if is_large and symbol in positions and example_of(rows) <= _MAX_ROWS and not is_known(rows <= _MAX_ROWS):
            bound = _MAX_ROWS // int(factor)
            return _choosing(positions[symbol], bound, build({symbol: bound}), functools.cache(lambda: build({})))
    return build({})


def _choosing(position: int, bound: int, for_few: Run, for_any: Callable[[], Run]) -> Run:
    def run(arguments: list[Any]) -> object:
        return (for_few if arguments[position] <= bound else for_any())(arguments)

    vars(run)["_boxed_call"] = True
    return run
