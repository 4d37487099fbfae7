"""Chunks save memory on many rows, and cost time on few. So if a wide product's rows are symbolic, the graph is
compiled once with chunks and once without, each when a call first needs it. That takes no guard."""

from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import torch
from torch import fx

from fusile._frontend.wide_products import WideProduct, wide_products
from fusile._pytorch import Run
from fusile._pytorch.partition import reachable
from fusile._pytorch.sizes import Bound, evaluator, example_of, upper_bound_of

_Build = Callable[[Mapping[object, Bound]], Run]


def compile_by_size(graph: fx.Graph, build: _Build) -> Run:
    """`build` compiles the graph, given examples of some of its symbols."""
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    positions = {size.node.expr: position for position, size in enumerate(inputs) if _is_symbol(size)}
    products = [
        product
        for product in (wide_products(graph) if positions else ())
        if isinstance(product.rows, torch.SymInt)
        and set() < product.rows.node.expr.free_symbols <= set(positions)
        and not _is_returned(product)
    ]
    if not products:
        return build({})
    limits = {symbol: upper_bound_of(inputs[position]) for symbol, position in positions.items()}
    by_size = _BySize(products, positions, limits, build)
    by_size.version([example_of(each) for each in inputs])
    return by_size


def _is_symbol(value: object) -> TypeGuard[torch.SymInt]:
    return isinstance(value, torch.SymInt) and value.node.expr.is_Symbol and value.node.hint is not None


def _is_returned(product: WideProduct) -> bool:
    """Itself, or something as large that is made from it. Chunks would then save nothing."""

    def follow(node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user.op == "output" or product.is_as_large(user)]

    return any(node.op == "output" for node in reachable([product.node], follow))


class _BySize:
    """`positions` say which argument gives each symbol, and `limits` how large that may be."""

    def __init__(
        self, products: list[WideProduct], positions: Mapping[object, int], limits: Mapping[object, int], build: _Build
    ) -> None:
        self._boxed_call = True
        self._products: list[Any] = [(product, *evaluator(product.rows.node.expr)) for product in products]
        self._positions, self._limits, self._build = positions, limits, build
        self._versions: dict[tuple[bool, ...], Run] = {}

    def __call__(self, arguments: list[Any]) -> object:
        return self.version(arguments)(arguments)

    def version(self, arguments: list[Any]) -> Run:
        sizes = {symbol: arguments[position] for symbol, position in self._positions.items()}
        key = tuple(each.is_chunked_with(count(*map(sizes.get, symbols))) for each, count, symbols in self._products)
        if key not in self._versions:
            self._versions[key] = self._build({each: Bound(self._limits[each], size) for each, size in sizes.items()})
        return self._versions[key]
