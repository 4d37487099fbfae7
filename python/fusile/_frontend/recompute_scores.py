"""Has the backward of spelled-out attention compute its scores again, so that memory is linear in the length.

The softmax is spelled out in the joint graph, and only each query's largest score and total are saved of it. The
same goes for a softmax that the user has spelled out. The compiler then finds the kernels of the forward and the
backward by data flow.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from fusile._frontend.recomputing import COPIES, MASKS, elements_of, forward_users, is_cheap
from fusile._frontend.shifts import MAXIMA, drop_gradients
from fusile._frontend.softmax import LOG_SOFTMAX, SAFE_SOFTMAX, SOFTMAX, replace_by_rounding, spell_out
from fusile._pytorch.calls import operators
from fusile._pytorch.partition import base_of, is_in_backward, must_recompute, must_save, reachable, with_views
from fusile._pytorch.retracing import insert_call
from fusile._pytorch.sizes import example_of, is_known, is_known_contiguous

aten = torch.ops.aten

# src/passes/recognise_attention.cpp has the same limits, and their reasons.
_SHORT_IN_HEAD_SIZES = 16
_SHORT_IF_MASKED = 7
_MIN_HEAD_SIZE = 64
_MAX_HEAD_SIZE = {"cpu": 512, "cuda": 256}
# Their scores take less memory than the keys do.
_FEW_QUERIES = 8
_LONG_MASK = 1024
_MUCH_SMALLER = 16

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_UNIFORM = torch.ops.fusile.uniform.default
_PRODUCTS = frozenset(operators("mm bmm addmm baddbmm"))
_STATISTICS = frozenset(operators("logsumexp sum.dim_IntList")) | MAXIMA
_SCALINGS = frozenset(operators("mul.Tensor native_dropout_backward"))


def recompute_scores(joint: fx.Graph, matmul: str) -> None:
    if matmul == "aten":
        return
    _recompute_masks(joint)
    # They are listed first, since spelling a softmax out adds an exponential.
    ops = SOFTMAX, SAFE_SOFTMAX, LOG_SOFTMAX, aten.exp.default
    for node in [node for op in ops for node in joint.find_nodes(op="call_function", target=op)]:
        is_softmax = node.target is not aten.exp.default or _is_shifted(node.all_input_nodes[0])
        if is_softmax and node.meta["val"].dtype in _DTYPES and not is_in_backward(node):
            _recompute(node, however_short=matmul == "generated")


def _is_shifted(exponent: fx.Node) -> bool:
    """By the maximum or the log-sum-exp of something."""
    if exponent.target in COPIES:
        return _is_shifted(exponent.all_input_nodes[0])
    if exponent.target is not aten.sub.Tensor or not isinstance(shift := exponent.args[1], fx.Node):
        return False
    sources = reachable([shift], lambda node: node.all_input_nodes[:1] if is_cheap(node) or _is_item(node) else ())
    return any(node.target in MAXIMA or node.target is aten.logsumexp.default for node in sources)


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _is_joint(node: fx.Node) -> bool:
    """Whether it joins tensors along their last dimension, as scores are with sinks or with further scores."""
    return node.target is aten.cat.default and (*node.args, 0)[1] in (-1, node.meta["val"].dim() - 1)


def _scoring(softmax: fx.Node) -> set[fx.Node]:
    """What makes its input element by element, back to the products."""

    def sources(node: fx.Node) -> list[fx.Node]:
        if _is_joint(node):
            return node.all_input_nodes
        return [each for each in node.all_input_nodes if is_cheap(node) and elements_of(each) == elements_of(node)]

    return reachable(softmax.all_input_nodes, sources)


def _recompute_masks(joint: fx.Graph) -> None:
    """Those of the libraries' attention that are made from positions, or from other things that are much smaller."""

    def is_long_and_cheap(node: fx.Node) -> bool:
        sizes = node.meta["val"].shape[-2:] if is_cheap(node) and not is_in_backward(node) else ()
        return len(sizes) == 2 and not any(is_known(size < _LONG_MASK) for size in sizes) and _has_one_device(node)

    calls = (node for node in joint.nodes if "scaled_dot_product" in str(node.meta.get("original_aten")))
    steps = _with_sources((each for call in calls for each in call.all_input_nodes), is_long_and_cheap)
    masks: set[fx.Node] = set()
    for node in sorted(steps):
        most = _elements_when_long(node) // _MUCH_SMALLER
        if all(each in masks or _elements_when_long(each) <= most for each in node.all_input_nodes):
            masks.add(node)
            must_recompute(node)


def _elements_when_long(node: fx.Node) -> int:
    """A later call may be far longer than the example."""
    sizes = node.meta["val"].shape if elements_of(node) else (0,)
    return math.prod(max(example_of(size), 0 if is_known(size < _LONG_MASK) else _LONG_MASK) for size in sizes)


def _has_one_device(node: fx.Node) -> bool:
    return node.target not in COPIES or node.all_input_nodes[0].meta["val"].device == node.meta["val"].device


def _recompute(softmax: fx.Node, however_short: bool) -> None:
    """A softmax by hand is given by its exponential."""
    scoring = _scoring(softmax)
    weights = reachable([softmax], lambda node: filter(is_cheap, forward_users(node)))
    readers = [user for node in weights for user in forward_users(node) if user not in weights]
    statistics = {user for node in scoring for user in forward_users(node) if user.target in MAXIMA}
    if is_by_hand := softmax.target is aten.exp.default:
        statistics |= {
            user for node in (*scoring, softmax) for user in forward_users(node) if user.target in _STATISTICS
        }
        readers = [node for node in readers if node not in statistics]
    short = _longest_stored(scoring, weights, readers)
    products = [node for node in scoring if node.target in _PRODUCTS and _is_long(node, short, however_short)]
    if (
        elements_of(softmax) == 0
        or not products
        or not readers
        or any(node.target not in _PRODUCTS for node in readers)
    ):
        return
    if softmax.target is LOG_SOFTMAX and all(node.target is not aten.exp.default for node in weights):
        return
    if not drop_gradients([node for node in statistics if node.target in MAXIMA]) and is_by_hand:
        return

    users = (user for view in with_views([softmax]) for user in view.users)
    gradients = [user for user in users if user.target is aten._softmax_backward_data.default]
    # `flex_attention` has this softmax between a float32 product and a 16-bit one. Its backward is as eager's own.
    is_flex = softmax.target is SAFE_SOFTMAX and _is_narrow(readers[0]) and not any(map(_is_narrow, products))
    if is_flex:
        _round_gradients_of_scores(products, readers[0].meta["val"].dtype)
    if len(gradients) == len(readers) == 1 and (
        of_result := _gradient_of_result(gradients[0], softmax, readers[0], is_flex)
    ):
        _take_row_sums_from_result(gradients[0], readers[0], of_result)
    saved = [] if is_by_hand else spell_out(softmax)
    # Those that only a result needs, such as `flex_attention`'s, are left to the partitioner.
    for node in statistics:
        values = [user for user in node.users if _is_item(user) and user.args[1] == 0] or [node]
        saved += [each for each in values if is_by_hand or any(user in scoring for user in each.users)]
    # Masks count too, which have the scores' sizes but for the heads.
    of_one_head = min(example_of(node.meta["val"].size(-2) * node.meta["val"].size(-1)) for node in products)
    for node in _with_sources(weights | scoring, lambda node: elements_of(node) >= of_one_head):
        if is_cheap(node) or node in products or (node in scoring and _is_joint(node)):
            must_recompute(node)
    for node in _copies_of_factors([*products, *readers]):
        must_recompute(node)
    for node in saved:
        must_save(node)


def _is_narrow(node: fx.Node) -> bool:
    return node.meta["val"].dtype in (torch.bfloat16, torch.float16)


def _is_on_tensor_cores(node: fx.Node) -> bool:
    if node.target not in _PRODUCTS or not _is_narrow(node):
        return False
    return bool(node.meta["val"].is_cuda and torch.cuda.get_device_capability(node.meta["val"].device) >= (8, 0))


def _longest_stored(scoring: set[fx.Node], weights: set[fx.Node], readers: list[fx.Node]) -> int:
    """In head sizes. A GPU's tensor cores beat its memory at any length, unless heads are wide or dropout draws again.

    They also beat its float32 products, which would make the scores from widened queries and keys."""
    count = max(map(elements_of, weights))
    steps = _with_sources(weights, lambda node: elements_of(node) == count)
    if all(map(_is_on_tensor_cores, readers)) and not any(map(_is_joint, scoring)):
        draws = any(node.target is _UNIFORM for node in steps)
        is_narrow = all(is_known(node.meta["val"].size(-1) <= _MIN_HEAD_SIZE) for node in readers)
        if (is_narrow and not draws) or not all(_is_narrow(node) for node in scoring if node.target in _PRODUCTS):
            return 0
    return _SHORT_IF_MASKED if any(node.target in MASKS for node in scoring) else _SHORT_IN_HEAD_SIZES


def _copies_of_factors(products: list[fx.Node]) -> set[fx.Node]:
    """Those that widen, repeat or lay out a factor for `bmm`, with the views between. Kernels read the original."""

    def copies(node: fx.Node) -> bool:
        if node.target in COPIES and not node.is_impure():
            source: Any = node.args[0]
            own, original = node.meta["val"], source.meta["val"]
            return _has_one_device(node) and bool(own.element_size() >= original.element_size())
        return base_of(node) is not node and isinstance(node.meta["val"], torch.Tensor)

    factors = [factor for product in products for factor in product.all_input_nodes]
    return reachable(filter(copies, factors), lambda node: filter(copies, node.all_input_nodes[:1]))


def _round_gradients_of_scores(products: list[fx.Node], dtype: torch.dtype) -> None:
    """Where they are multiplied by the queries and the keys, which have been widened from that dtype."""
    for product in products:
        factors = with_views(map(base_of, product.all_input_nodes))
        for twin in {user for factor in factors for user in factor.users if is_in_backward(user)}:
            for gradient in set(twin.all_input_nodes) - factors if twin.target is product.target else ():
                narrow = insert_call(twin, aten._to_copy.default, gradient, dtype=dtype)
                twin.replace_input_with(gradient, insert_call(twin, aten._to_copy.default, narrow, dtype=torch.float32))


def _with_sources(nodes: Iterable[fx.Node], counts: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Those that count, as far back as they are cheap."""
    return reachable(filter(counts, nodes), lambda node: filter(counts, node.all_input_nodes if is_cheap(node) else ()))


def _is_long(product: fx.Node, short: int, however_short: bool) -> bool:
    right: Any = product.args[-1]
    depth = example_of(right.meta["val"].size(-2))
    longest = _FEW_QUERIES if however_short else max(_FEW_QUERIES, short * max(depth, _MIN_HEAD_SIZE))
    is_short = any(is_known(size <= longest) for size in product.meta["val"].shape[-2:])
    return not is_short and (however_short or depth <= _MAX_HEAD_SIZE.get(right.meta["val"].device.type, 0))


class _Path(NamedTuple):
    start: fx.Node
    factors: Counter[object]


def _linear_path(node: Any, is_start: Callable[[fx.Node], bool], may_round: bool) -> _Path | None:
    """The start, and the factors between that and `node`, if all else there keeps the numbers in row-major order."""
    factors, count = Counter[object](), elements_of(node)
    while elements_of(node) == count and (may_round or node.meta["val"].dtype == torch.float32):
        if is_start(node):
            return _Path(node, factors)
        base = base_of(node)
        if base is not node and is_known_contiguous(node.meta["val"]) and is_known_contiguous(base.meta["val"]):
            node = base
        elif node.target in _SCALINGS or node.target in COPIES:
            factors.update(map(_origin, node.args[1:]))
            node = node.args[0]
        else:
            break
    return None


def _origin(value: Any) -> Any:
    """What autograd saved, given what it unpacked."""
    while isinstance(value, fx.Node) and value.target in (aten.alias.default, aten.detach.default):
        value = value.args[0]
    return value


def _gradient_of_result(gradient: fx.Node, softmax: fx.Node, result: Any, may_round: bool) -> fx.Node | None:
    """The dO in `dP = dO @ V.T`, if the result is `O = P @ V`. P may be multiplied on its way, as by dropout.

    Where eager sums `dP * P` in 16 bits, its roundings cancel if one key has nearly all the weight. These would not."""
    forward = _linear_path(result.args[0], lambda node: node is softmax, may_round)
    backward = _linear_path(gradient.args[0], lambda node: node.target is result.target, may_round)
    if len(result.args) != 2 or forward is None or backward is None or forward.factors != backward.factors:
        return None
    of_result, values = cast(tuple[fx.Node, fx.Node], backward.start.args)
    is_transposed = values.target is aten.t.default or (
        values.target is aten.transpose.int and values.args[1:] == (1, 2)
    )
    weights, keys = softmax.meta["val"], result.args[1].meta["val"].size(-2)
    is_along_keys = softmax.args[1] in (-1, weights.dim() - 1) and is_known(weights.size(-1) == keys)
    return of_result if is_transposed and is_along_keys and _origin(values.args[0]) is result.args[1] else None


def _take_row_sums_from_result(gradient: fx.Node, result: fx.Node, of_result: fx.Node) -> None:
    """The backward needs `sum(dP * P)` for each query, which would take two more products. It is `sum(dO * O)`."""

    def call(op: Any, *arguments: object) -> fx.Node:
        return insert_call(gradient, op, *arguments)

    of_weights, weights = gradient.args[:2]
    wide = insert_call(gradient, aten._to_copy.default, of_result, dtype=torch.float32)
    sums = call(aten.sum.dim_IntList, call(aten.mul.Tensor, wide, result), [-1], True)
    rows = enumerate(gradient.meta["val"].shape[:-1])
    sizes = [*(size if isinstance(size, int) else call(aten.sym_size.int, of_weights, dim) for dim, size in rows), 1]
    centred = call(aten.sub.Tensor, of_weights, call(aten.view.default, sums, sizes))
    replace_by_rounding(gradient, call(aten.mul.Tensor, weights, centred))
