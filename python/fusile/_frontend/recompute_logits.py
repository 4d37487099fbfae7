"""Has the backward compute a large product again, with the softmax along its rows, in place of saving either.

Only each row's statistics are saved. src/passes/chunk_products.cpp then runs the forward and the backward in chunks.
"""

import operator

import torch
from torch import fx

from fusile._frontend.recomputing import elements_of, forward_users, is_cheap
from fusile._frontend.softmax import LOG_SOFTMAX, SOFTMAX, spell_out
from fusile._fusile import is_worth_chunking
from fusile._pytorch.calls import operators
from fusile._pytorch.partition import is_in_backward, must_recompute, must_save, reachable
from fusile._pytorch.sizes import example_of

_PRODUCTS = operators("mm addmm")
_REDUCTIONS = frozenset(
    operators(
        "amax amin argmax argmin gather index.Tensor linalg_vector_norm logsumexp max.dim mean mean.dim min.dim "
        "nll_loss_forward nll_loss2d_forward sum sum.dim_IntList"
    )
)


def recompute_logits(joint: fx.Graph) -> None:
    for op in _PRODUCTS:
        for product in joint.find_nodes(op="call_function", target=op):
            result, right = product.meta["val"], product.args[-1].meta["val"]
            rows, depth, columns = map(example_of, (result.size(0), *right.shape))
            if not is_in_backward(product) and is_worth_chunking(rows, depth, columns, result.element_size()):
                _recompute(product)


def _recompute(product: fx.Node) -> None:
    def is_softmax(node: fx.Node) -> bool:
        return node.target in (SOFTMAX, LOG_SOFTMAX)

    def is_wide(node: fx.Node) -> bool:
        is_elementwise = is_softmax(node) or (is_cheap(node) and node.target not in _REDUCTIONS)
        return is_elementwise and 2 * elements_of(node) >= elements_of(product)

    wide = reachable([product], lambda node: filter(is_wide, forward_users(node)))
    readers = {user for node in wide for user in forward_users(node)} - wide
    if any(reader.target not in _REDUCTIONS for reader in readers):
        return
    saved = [statistic for softmax in sorted(filter(is_softmax, wide)) for statistic in spell_out(softmax)]
    for node in reachable([product, *wide], lambda node: filter(is_wide, forward_users(node))):
        must_recompute(node)
    for node in (*saved, *readers):
        items = [user for user in node.users if user.target is operator.getitem]
        for each in [node] if isinstance(node.meta["val"], torch.Tensor) else items:
            must_save(each)
