"""Runs only the part of a backward graph that gradients reach, as eager does.

An output that the loss does not use has no gradient. Zeros cannot stand in for it: zero times infinity is NaN, and an
optimiser treats a parameter with a gradient of zeros otherwise than one with none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx

from fusile._pytorch import Run
from fusile._pytorch.forward_ad import may_meet_duals
from fusile._pytorch.retracing import copy_of, differ_only_in_layout, tracing_like
from fusile._pytorch.tensors import is_batched, materialise
from fusile._pytorch.unused_outputs import autograd_node_of, parts_of_subclasses, size_node

aten = torch.ops.aten

# For further sets of missing gradients, as when a Jacobian is taken an output at a time, the graph runs in eager.
_MOST_COMPILED = 8


class Backward:
    """`gradients` are positions among the module's inputs. `build` compiles a version of the module."""

    def __init__(
        self, module: fx.GraphModule, gradients: Sequence[int], build: Callable[[fx.GraphModule], Run]
    ) -> None:
        self._boxed_call = True
        self._module = module
        self._gradients = gradients
        self._build = build
        self._compiled: dict[tuple[int, ...], Run] = {}
        self._uncompiled = functools.lru_cache(maxsize=256)(functools.partial(_without_gradients, module, gradients))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, arguments: list[Any]) -> object:
        missing = tuple(position for position in self._gradients if arguments[position] is None)
        if may_meet_duals():
            return self._uncompiled(missing)(*arguments)
        # Nothing guards a gradient against being a batch, as with `is_grads_batched`, or a lazily negated view.
        for position in self._gradients:
            if isinstance(arguments[position], torch.Tensor):
                if is_batched(arguments[position]):
                    return self._uncompiled(missing)(*arguments)
                arguments[position] = materialise(arguments[position])
        return self.version(missing)(arguments)

    def version(self, missing: tuple[int, ...]) -> Run:
        if missing not in self._compiled:
            if len(self._compiled) == _MOST_COMPILED:
                return lambda arguments: self._uncompiled(missing)(*arguments)
            self._compiled[missing] = self._build(_without_gradients(self._module, self._gradients, missing))
        return self._compiled[missing]


def _without_gradients(module: fx.GraphModule, gradients: Sequence[int], missing: Sequence[int]) -> fx.GraphModule:
    """A copy of the module that takes None at these positions."""
    module = copy_of(module)
    graph = module.graph
    output, placeholders = graph.output_node(), graph.find_nodes(op="placeholder")
    if missing:
        absent = _absent_nodes(graph, *({placeholders[position] for position in each} for each in (missing, gradients)))
        parts, results = parts_of_subclasses(output), cast(Sequence[Any], output.args[0])
        output.args = (tuple(None if node in absent and k not in parts else node for k, node in enumerate(results)),)
        for node in list(graph.nodes):
            if node not in absent:
                _do_without(node, absent)
        for node in reversed(graph.nodes):
            if node in absent and node.op == "placeholder":
                node.meta["val"] = None
            elif node in absent:
                graph.erase_node(node)
    return module


def _downstream(graph: fx.Graph, sources: set[fx.Node]) -> set[fx.Node]:
    """What is computed from the sources' elements, and not just from their sizes."""
    reached = set(sources)
    for node in graph.nodes:
        if not isinstance(node.meta.get("val"), torch.SymInt) and not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached


def _absent_nodes(graph: fx.Graph, missing: set[fx.Node], gradients: set[fx.Node]) -> set[fx.Node]:
    """The nodes that only missing gradients reach. A function of autograd's that gets any other runs whole."""
    live = _downstream(graph, gradients - missing)
    candidates = _downstream(graph, missing) - live - {graph.output_node()}
    # Effects must happen, and only a tensor can be replaced by zeros.
    live |= {node for node in candidates - missing if node.is_impure() or not _holds_tensors(node)}
    running = set(map(autograd_node_of, live))
    return {node for node in candidates if node in missing or autograd_node_of(node) not in running}


def _holds_tensors(node: fx.Node) -> bool:
    value = node.meta.get("val")
    items = value if isinstance(value, list | tuple) else [value]
    return all(item is None or (isinstance(item, torch.Tensor) and item.layout == torch.strided) for item in items)


def _do_without(node: fx.Node, absent: set[fx.Node]) -> None:
    present = [operand for operand in node.all_input_nodes if operand not in absent]
    if node.target is aten.add.Tensor and not node.kwargs and len(present) == 1 and len(node.all_input_nodes) == 2:
        total, term = node.meta["val"], present[0].meta["val"]
        if differ_only_in_layout(term, total) and str(term.stride()) == str(total.stride()):
            node.replace_all_uses_with(present[0])
            node.graph.erase_node(node)
            return
    for operand in node.all_input_nodes:
        if operand in absent:
            with node.graph.inserting_before(node):
                node.replace_input_with(operand, _zeros_like(node.graph, operand.meta["val"]))


def _zeros_like(graph: fx.Graph, value: torch.Tensor) -> fx.Node:
    layout = tuple([size_node(graph, each) for each in numbers] for numbers in (value.shape, value.stride()))
    empty = graph.call_function(aten.empty_strided.default, layout, {"dtype": value.dtype, "device": value.device})
    zeros = graph.call_function(aten.zero.default, (empty,))
    with tracing_like([value]) as retrace:
        for node in (empty, zeros):
            retrace(node, value.new_empty_strided, (value.shape, value.stride()), {})
    return zeros
