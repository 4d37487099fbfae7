"""Splices into a graph the graphs that it calls a fixed number of times, so that fusion crosses their edges.

Those are the regions of `nested_compile_region`, which were traced once for all their uses, and the rounds of an
`associative_scan` whose length is static.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fusile._frontend.graph_pass import trace_again
from fusile._pytorch.higher_order import (
    ASSOCIATIVE_SCAN,
    FUNCTIONALISED,
    REGION,
    body_at,
    eager_associative_scan,
    graph_modules,
)
from fusile._pytorch.mutating_calls import refuse_offsets_in_writing_bodies, writes_to_view
from fusile._pytorch.retracing import insert_call, lie_alike, tracing_like, values_of
from fusile._pytorch.sizes import is_known

aten = torch.ops.aten


class _Use(NamedTuple):
    """A graph that stands for a node. After its results, the node gives the new contents of the `written` operands."""

    name: str
    operands: Sequence[Any]
    written: Sequence[int] = ()


def splice_regions(module: fx.GraphModule) -> None:
    """In place. A region's own regions come after it, and are spliced in their turn."""
    has_changed = False
    for node in module.graph.nodes:
        if node.target in (REGION, FUNCTIONALISED, ASSOCIATIVE_SCAN) and (use := _use_at(module, node)):
            _splice(module, node, use)
            has_changed = True
    if has_changed:
        for attribute in module.graph.find_nodes(op="get_attr"):
            if not attribute.users:
                module.graph.erase_node(attribute)
        # All uses have had the same traced values, which makes them seem to share their memory.
        trace_again(module, tracing_like(values_of(module.graph.nodes)))
        module.recompile()
    refuse_offsets_in_writing_bodies(module)


def _use_at(module: fx.GraphModule, node: Any) -> _Use | None:
    if node.target is ASSOCIATIVE_SCAN:
        return _rounds_of_scan(module, node)
    use = _Use(node.args[0].target, node.args[2:]) if node.target is REGION else _writing_use(node)
    if use is None or any(user.target is not operator.getitem for user in node.users):
        return None
    graph = operator.attrgetter(use.name)(module).graph
    pairs = zip(values_of(use.operands), values_of(graph.find_nodes(op="placeholder")), strict=True)
    is_as_traced = all(lie_alike(given, traced) for given, traced in pairs if isinstance(traced, torch.Tensor))
    # Each use would need sizes of its own.
    reveals_sizes = any(each.meta.get("unbacked_bindings") for each in (node, *graph.nodes))
    moves_offsets = _has_offsets([*use.operands, node, *graph.find_nodes(op="placeholder")]) and _counts_offsets(module)
    return use if is_as_traced and not reveals_sizes and not moves_offsets else None


def _has_offsets(nodes: Sequence[object]) -> bool:
    tensors = (each for each in pytree.tree_leaves(values_of(nodes)) if isinstance(each, torch.Tensor))
    return any(each.layout == torch.strided and not is_known(each.storage_offset() == 0) for each in tensors)


def _counts_offsets(module: fx.GraphModule) -> bool:
    """Whether any node names a place in a storage, which a splice may give another start."""
    return any(
        "as_strided" in str(node.target) or writes_to_view(node)
        for each in graph_modules(module)
        for node in each.graph.nodes
    )


def _writing_use(node: Any) -> _Use | None:
    """Of a region that writes to whole operands, as to a cache."""
    named = dict(node.kwargs)
    if node.args[0] is not REGION:
        return None
    region, bases, *_ = (named.pop(name, None) for name in ("subgraph", "_all_bases", "identifier", "_op_schema"))
    operands, written = list[object](), {}
    while named:
        name = f"arg{len(operands)}"
        if (base := named.pop(f"_{name}_base_index", None)) is not None:
            written[base] = len(operands)
        elif name not in named:
            return None  # it describes a view
        operands.append(named.pop(name) if base is None else bases[base])
    is_each_written_once = len(written) == len(bases) == sum(name.endswith("_base_index") for name in node.kwargs)
    return _Use(region.target, operands, [written[k] for k in range(len(bases))]) if is_each_written_once else None


def _rounds_of_scan(module: fx.GraphModule, node: Any) -> _Use | None:
    """They are eager's, so each element is combined in the same order."""
    attribute, elements, others = node.args
    count, values = len(elements), values_of([*elements, *others])
    if not isinstance(values[0].size(0), int) or values[0].size(0) < 2:
        return None

    def scan(*operands: object) -> object:
        return eager_associative_scan(body_at(module, attribute), operands[:count], additional_inputs=operands[count:])

    with tracing_like(values):
        rounds = make_fx(scan)(*values)
    module.add_submodule(name := f"rounds_of_{node.name}", rounds)
    return _Use(name, [*elements, *others])


def _splice(module: fx.GraphModule, call: fx.Node, use: _Use) -> None:
    graph, region = module.graph, operator.attrgetter(use.name)(module).graph
    inputs = region.find_nodes(op="placeholder")
    copies: dict[fx.Node, Any] = dict(zip(inputs, use.operands, strict=True))
    contents: dict[fx.Node, Any] = {}
    following = call.next
    with graph.inserting_before(following):
        for node in region.nodes:
            if node.target is aten.copy_.default and node.args[0] in inputs:
                operands = fx.map_arg(node.args[:2], copies.__getitem__)
                copies[node] = contents[node.args[0]] = graph.call_function(aten.copy.default, operands)
                copies[node].meta = dict(node.meta)
            elif node.op not in ("placeholder", "output"):
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
                copy.target = f"{use.name}.{node.target}" if node.op == "get_attr" else node.target
                # To autograd, the whole region is one function.
                copy.meta.update(seq_nr=call.meta.get("seq_nr"), is_gradient_acc=False)
                copy.meta.setdefault("stack_trace", call.meta.get("stack_trace"))
    results = list(fx.map_arg(region.output_node().args[0], copies.__getitem__))
    results += [contents.get(inputs[k], use.operands[k]) for k in use.written]
    for user in list(call.users):
        _replace(user, results[user.args[1]], following=user.next)  # type: ignore[index]
    graph.erase_node(call)


def _replace(old: fx.Node, new: Any, following: fx.Node) -> None:
    """Keeps the layout that the rest of the graph was traced with."""
    value = old.meta.get("val")
    if isinstance(value, torch.Tensor) and not lie_alike(new.meta["val"], value):
        sizes = [
            size if isinstance(size, int) else insert_call(following, aten.sym_size.int, new, dim)
            for dim, size in enumerate(value.shape)
        ]
        options = {"dtype": value.dtype, "device": value.device}
        empty = insert_call(following, aten.empty_permuted.default, sizes, list(value.dim_order()), **options)
        new = insert_call(following, aten.copy.default, empty, new)
    for user in list(old.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda each: new if each is old else each)
    old.graph.erase_node(old)
