"""Finds the products that src/passes/chunk_products.cpp cuts into chunks, given enough rows."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from fusile._fusile import is_worth_chunking
from fusile._pytorch.calls import operators
from fusile._pytorch.sizes import example_of, example_with_more, is_known, upper_bound_of

_PRODUCTS = frozenset(operators("mm addmm bmm baddbmm"))


class WideProduct(NamedTuple):
    node: fx.Node
    rows: Any  # of all matrices in a batch
    depth: int
    columns: int
    element_bytes: int

    def is_chunked_with(self, rows: int) -> bool:
        return is_worth_chunking(rows, self.depth, self.columns, self.element_bytes)

    def is_as_large(self, node: fx.Node) -> bool:
        """About, once it has many rows. With the few of a first call, its weight would count too."""
        if not isinstance(value := node.meta.get("val"), torch.Tensor):
            return False
        own, other = (example_with_more(each.numel(), self.rows) for each in (self.node.meta["val"], value))
        return 2 * other >= own


def wide_products(graph: fx.Graph) -> list[WideProduct]:
    """Those that are large enough at the most rows that a call may give them."""
    products = filter(None, (_as_one_product(node) for node in graph.nodes if node.target in _PRODUCTS))
    return [product for product in products if product.is_chunked_with(upper_bound_of(product.rows))]


def _as_one_product(node: Any) -> WideProduct | None:
    """Nothing for a batch whose matrices each have their own weight."""
    result, weight = node.meta["val"], node.args[-1].meta["val"]
    if weight.dim() == 3 and not (is_known(weight.size(0) == 1) or is_known(weight.stride(0) == 0)):
        return None
    depth, columns = map(example_of, weight.shape[-2:])
    return WideProduct(node, math.prod(result.shape[:-1]), depth, columns, result.element_size())
