"""The option `freeze`: computes once what depends on a model's weights alone.

Dynamo lets all instances of a module share one graph, so the results cannot be built into it. They become further
inputs, which are kept for each set of weights that the graph is called with.
"""

import operator
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from fusile import _pytorch
from fusile._diagnostics.ancestors import ancestors_of
from fusile._frontend.convolution_rewrites import fold_batch_norms, is_preparation, lay_out_filters

aten = torch.ops.aten

# A result that is much larger than what it is made from is cheaper to make again than to keep and load.
_MOST_GROWTH = 2
_SMALL_BYTES = 1 << 20


class _Kept(NamedTuple):
    """For one set of weights, until one of them is written to or freed."""

    results: list[torch.Tensor]
    watches: list[_pytorch.Watch]
    references: list[object]


class Frozen:
    """`module` is what remains to be compiled, as `run`. `weights` are positions among the given module's inputs."""

    def __init__(self, module: fx.GraphModule, weights: Collection[int]) -> None:
        self._boxed_call = True
        graph = fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        graph.output_node().meta = module.graph.output_node().meta
        placeholders = graph.find_nodes(op="placeholder")
        written = _pytorch.written_inputs(graph)
        fixed = {node for node in map(placeholders.__getitem__, weights) if node not in written and _is_static(node)}

        for rewrite in (fold_batch_norms, lay_out_filters):
            with _pytorch.tracing_like([node.meta.get("val") for node in graph.nodes]) as retrace:
                rewrite(graph, _constants_in(graph, fixed), retrace)
        folded = _worth_folding(graph, _constants_in(graph, fixed), fixed)
        self._fold, used = _function_for(module, folded)
        self._positions = [placeholders.index(node) for node in used]
        self._strides = [None if node.meta["val"] is ... else node.meta["val"].stride() for node in folded]
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            for node in folded:
                node.replace_all_uses_with(graph.placeholder(f"frozen_{node.name}"), propagate_meta=True)
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or not _is_pure(node))

        self.module = fx.GraphModule(module, graph)
        self.run: _pytorch.Run
        self._kept: dict[tuple[int, ...], _Kept] = {}
        self._still_read = [index for index, node in enumerate(used) if node.users]

    def __call__(self, arguments: list[Any]) -> object:
        weights = [arguments[position] for position in self._positions]
        key = tuple(map(id, weights))
        kept = self._kept.get(key)
        if kept is None or any(map(_pytorch.Watch.has_seen_a_write, kept.watches, weights)):
            kept = self._kept[key] = self._compute(key, weights)
        arguments += kept.results
        results = self.run(arguments)
        for index in self._still_read:
            kept.watches[index].excuse_reads(weights[index])
        return results

    def _compute(self, key: tuple[int, ...], weights: list[torch.Tensor]) -> _Kept:
        watches = list(map(_pytorch.Watch, weights))
        with torch.no_grad():
            results = list(map(_with_strides, self._fold(*weights), self._strides))
        for watch, weight in zip(watches, weights, strict=True):
            watch.start(weight)
        return _Kept(results, watches, [weakref.ref(each, lambda _: self._kept.pop(key, None)) for each in weights])


def _with_strides(value: torch.Tensor, strides: tuple[int, ...] | None) -> torch.Tensor:
    if strides is None or value.stride() == strides:
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)


def _is_static(node: fx.Node) -> bool:
    value = node.meta.get("val")
    tensors = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, torch.Tensor) and _pytorch.is_static(each) for each in tensors)


def _is_pure(node: fx.Node) -> bool:
    if node.op == "get_attr" or node.target is operator.getitem or is_preparation(node):
        return True
    return getattr(node.target, "namespace", None) in ("aten", "prims") and not node.is_impure()


def _constants_in(graph: fx.Graph, weights: set[fx.Node]) -> set[fx.Node]:
    constants = set(weights)
    for node in graph.nodes:
        can_be_known = is_preparation(node) or (_is_pure(node) and _is_static(node))
        if can_be_known and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def _worth_folding(graph: fx.Graph, constants: set[fx.Node], weights: set[fx.Node]) -> list[fx.Node]:
    """The constants that the rest of the graph is to be handed, in order."""
    # By constant: the bytes of the largest weight that it is made from.
    sources = {node: _bytes_of(node) for node in weights}
    for node in graph.nodes:
        if node in constants and (known := [sources[each] for each in node.all_input_nodes if each in sources]):
            sources[node] = sum(known) if node.target in (aten.cat.default, aten.stack.default) else max(known)
    # The caller may write to what it is given.
    returned = _storages_of(graph.output_node().all_input_nodes)

    def is_worth_keeping(node: fx.Node) -> bool:
        if is_preparation(node):
            return True
        if node not in sources or node.op != "call_function" or not isinstance(node.meta["val"], torch.Tensor):
            return False
        is_view = _storages_of([node]) <= _storages_of(_operands_of(node))
        is_small = _bytes_of(node) <= max(_SMALL_BYTES, _MOST_GROWTH * sources[node])
        return is_small and not is_view and not _storages_of([node]) & returned

    folded, needed = [], set()
    for node in reversed(graph.nodes):
        if node in needed and is_worth_keeping(node):
            folded.append(node)
        elif node in needed or node not in constants:
            needed.update(node.all_input_nodes)
    return folded[::-1]


def _operands_of(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[0].all_input_nodes if node.target is operator.getitem else node.all_input_nodes


def _storages_of(nodes: list[fx.Node]) -> set[int]:
    values = (node.meta.get("val") for node in nodes)
    return {_pytorch.storage_of(value) for value in values if isinstance(value, torch.Tensor)}


def _bytes_of(node: fx.Node) -> int:
    return int(node.meta["val"].numel() * node.meta["val"].element_size())


def _function_for(root: fx.GraphModule, results: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A function that computes these nodes in eager, and the placeholders that are its parameters."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in ancestors_of(results):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return fx.GraphModule(root, graph), [node for node in copies if node.op == "placeholder"]
