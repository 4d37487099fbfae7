"""A product of a few rows has a schedule of its own, which is slow on many. So if their number is symbolic, the graph
is compiled for each of some small limits and for any number, each when a call first needs it. That takes no guard."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import fx

from fusile._pytorch import Run
from fusile._pytorch.calls import operators
from fusile._pytorch.sizes import Bound, evaluator, example_of, is_known

_QUANTISED = "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _int_mm _scaled_mm"
_PRODUCTS = frozenset(operators(f"mm addmm bmm baddbmm {_QUANTISED}"))
_MAX_ROWS = 32
# What is best for one of these numbers of rows is far from it for another.
_LIMITS = (4, 16, _MAX_ROWS)
# A smaller weight is not worth compiling again.
_MIN_WEIGHT_ELEMENTS = 1 << 16


def compile_by_rows(graph: fx.Graph, build: Callable[[Mapping[object, Bound]], Run]) -> Run:
    """`build` compiles the graph, given upper bounds of some of its symbols."""
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    positions = {size.node.expr: position for position, size in enumerate(inputs) if isinstance(size, torch.SymInt)}
    for node in graph.nodes if positions else ():
        if node.target not in _PRODUCTS or not isinstance(rows := node.meta["val"].size(-2), torch.SymInt):
            continue
        if (
            not rows.node.expr.free_symbols <= set(positions)
            or is_known(rows <= _MAX_ROWS)
            or is_known(rows > _MAX_ROWS)
        ):
            continue
        if any(example_of(each.meta["val"].numel()) >= _MIN_WEIGHT_ELEMENTS for each in node.all_input_nodes):
            by_rows = _ByRows(rows.node.expr, positions, build)
            by_rows.version([example_of(each) for each in inputs])
            return by_rows
    return build({})


class _ByRows:
    """`positions` say which argument gives each symbol of `rows`."""

    def __init__(
        self, rows: Any, positions: Mapping[object, int], build: Callable[[Mapping[object, Bound]], Run]
    ) -> None:
        self._boxed_call = True
        self._count_rows, self._symbols = evaluator(rows)
        self._positions = [positions[symbol] for symbol in self._symbols]
        self._build, self._for_any = build, functools.cache(lambda: build({}))
        self._for_few: dict[int, tuple[list[int], Run]] = {}

    def __call__(self, arguments: list[Any]) -> object:
        return self.version(arguments)(arguments)

    def version(self, arguments: list[Any]) -> Run:
        sizes = [arguments[position] for position in self._positions]
        rows = self._count_rows(*sizes)
        for limit in (limit for limit in _LIMITS if cast(int, rows) <= limit):
            if limit not in self._for_few:
                bounds = self._bounds(sizes, limit)
                run = self._build(dict(zip(self._symbols, map(Bound, bounds, sizes), strict=True)))
                self._for_few[limit] = bounds, run
            bounds, run = self._for_few[limit]
            if all(map(operator.le, sizes, bounds)):
                return run
        return self._for_any()

    def _bounds(self, sizes: list[int], limit: int) -> list[int]:
        """The symbols grow in turns, for as long as the rows stay within the limit."""
        bounds = list(sizes)
        for k in [*range(len(bounds))] * limit:
            bounds[k] += cast(int, self._count_rows(*bounds[:k], bounds[k] + 1, *bounds[k + 1 :])) <= limit
        return bounds
