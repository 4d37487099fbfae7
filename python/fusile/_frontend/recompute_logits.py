"""Has the backward compute a large product again, with the softmax along its rows, in place of saving either.

Only each row's statistics are saved. src/passes/chunk_products.cpp then runs the forward and the backward in chunks.
"""

import operator

import torch
from torch import fx

from fusile._frontend.recomputing import forward_users, is_cheap
from fusile._frontend.softmax import LOG_SOFTMAX, SOFTMAX, spell_out
from fusile._frontend.wide_products import WideProduct, wide_products
from fusile._pytorch.calls import operators
from fusile._pytorch.partition import is_in_backward, must_recompute, must_save, reachable

_REDUCTIONS = frozenset(
    operators(
        "amax amin argmax argmin gather index.Tensor linalg_vector_norm logsumexp max.dim mean mean.dim min.dim "
        "nll_loss_forward nll_loss2d_forward sum sum.dim_IntList"
    )
) | {torch.ops.fusile.log_softmax_statistics.default}
_WRITES = frozenset(operators("fill.Scalar fill.Tensor select_scatter slice_scatter"))
# A scatter fuses only into a constant, as in one-hot labels.
_SCATTERS = frozenset(operators("scatter.src scatter.value"))
# They read only the shape of their operand.
_FACTORIES = frozenset(operators("empty_like full_like ones_like zeros_like new_empty new_full new_ones new_zeros"))


def recompute_logits(joint: fx.Graph) -> None:
    """What is saved cannot follow each call's sizes. So a product is computed again if any call could make it large."""
    for product in wide_products(joint):
        if not is_in_backward(product.node):
            _recompute(product)


def _is_softmax(node: fx.Node) -> bool:
    return node.target in (SOFTMAX, LOG_SOFTMAX)


def _is_elementwise(node: fx.Node) -> bool:
    is_split = isinstance(node.meta.get("val"), list | tuple) and getattr(node.target, "is_view", False)
    if node.target is operator.getitem or is_split or _is_softmax(node):
        return True
    return node.target in _WRITES or (is_cheap(node) and node.target not in _REDUCTIONS)


def _readers_of(node: fx.Node) -> list[fx.Node]:
    return [user for user in forward_users(node) if user.target not in _FACTORIES]


def _work_on(products: set[fx.Node]) -> set[fx.Node]:
    return reachable(products, lambda node: filter(_is_elementwise, _readers_of(node)))


def _made_from_little(wide: set[fx.Node], product: WideProduct) -> set[fx.Node]:
    """The other large values that the work reads, such as one-hot labels, if they are made of small ones alone."""

    def large_operands(node: fx.Node) -> list[fx.Node]:
        if node.target in _FACTORIES or not is_free(node):
            return []
        return [each for each in node.all_input_nodes if product.is_as_large(each)]

    def is_free(node: fx.Node) -> bool:
        return is_cheap(node) or node.target in _FACTORIES | _SCATTERS | _WRITES

    operands = {operand for node in wide for operand in node.all_input_nodes if product.is_as_large(operand)} - wide
    sources = (reachable([operand], large_operands) for operand in operands)
    return {node for nodes in sources if all(map(is_free, nodes)) for node in nodes}


def _recompute(product: WideProduct) -> None:
    wide = _work_on({product.node})
    readers = {user for node in wide for user in _readers_of(node)} - wide
    if any(reader.target not in _REDUCTIONS for reader in readers):
        return
    saved = [statistic for softmax in sorted(filter(_is_softmax, wide)) for statistic in spell_out(softmax)]
    for node in _work_on(wide) | _made_from_little(wide, product):
        must_recompute(node)
    for node in (*saved, *readers):
        items = [user for user in node.users if user.target is operator.getitem]
        for each in [node] if isinstance(node.meta["val"], torch.Tensor) else items:
            must_save(each)
