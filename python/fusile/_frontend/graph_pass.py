"""Runs a user's FX pass between recording what callers may rely on and compiling."""

import operator
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from fusile._pytorch.calls import custom_operator
from fusile._pytorch.higher_order import FUNCTIONALISED
from fusile._pytorch.patches import tracing_exactly
from fusile._pytorch.retracing import differ_only_in_layout, map_arguments, tracing_like

aten = torch.ops.aten

GraphPass = Callable[[fx.GraphModule], fx.GraphModule | None]

# In a node's meta: by position among its arguments, each tensor as it was traced before the pass.
_PROMISES = "fusile_promises"


def map_promised(node: fx.Node, convert: Callable[[fx.Node, torch.Tensor | None], Any]) -> Any:
    """The node's args and kwargs, with each node among them converted, given the tensor that it must be laid out as."""
    promises = node.meta.get(_PROMISES)
    if promises is None:
        return fx.map_arg((node.args, node.kwargs), lambda argument: convert(argument, None))
    return map_arguments(node, lambda path, argument: convert(argument, promises.get(path)))


def run_graph_pass(module: fx.GraphModule, graph_pass: GraphPass) -> fx.GraphModule:
    """The module after the pass, with an up-to-date traced value in every node."""
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    output_count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    tracing = tracing_like([node.meta.get("val") for node in module.graph.nodes])
    promises = _record_promises(module.graph)

    returned = graph_pass(module)
    if returned is not None and not isinstance(returned, fx.GraphModule):
        raise TypeError(f"graph_pass must return a GraphModule or None, not {type(returned).__name__}.")
    module = module if returned is None else returned
    module.graph.lint()
    placeholders = module.graph.find_nodes(op="placeholder")
    outputs = module.graph.output_node().args[0]
    if len(placeholders) != len(inputs) or not isinstance(outputs, list | tuple) or len(outputs) != output_count:
        raise ValueError(
            f"graph_pass must keep the graph's {len(inputs)} inputs and its tuple of {output_count} outputs."
        )

    for node, value in zip(placeholders, inputs, strict=True):
        node.meta["val"] = value
    _restore_promises(module.graph, promises)
    trace_again(module, tracing)
    return module


def trace_again(module: fx.GraphModule, tracing: AbstractContextManager[Callable[..., None]]) -> None:
    """Brings every node's traced value up to date with those of the inputs."""
    with tracing as retrace, tracing_exactly():
        for node in module.graph.nodes:
            _retrace(module, node, retrace)


def _promisee(node: fx.Node) -> object:
    """Whoever depends on the layout of the node's arguments: the caller, a custom operator, or nobody."""
    return "caller" if node.op == "output" else custom_operator(node)


def _record_promises(graph: fx.Graph) -> dict[object, list[dict[object, torch.Tensor]]]:
    recorded = defaultdict(list)
    for node in graph.nodes:
        if promisee := _promisee(node):
            node.meta[_PROMISES] = _traced_tensors(node)
            recorded[promisee].append(node.meta[_PROMISES])
    return recorded


def _traced_tensors(node: fx.Node) -> dict[object, Any]:
    traced: dict[object, object] = {}
    map_arguments(node, lambda path, argument: traced.setdefault(path, argument.meta.get("val")))
    # The offset of a written view goes with the layout that its base was traced with.
    kinds = (torch.Tensor, torch.SymInt) if node.target is FUNCTIONALISED else torch.Tensor
    return {path: value for path, value in traced.items() if isinstance(value, kinds)}


def _restore_promises(graph: fx.Graph, recorded: dict[object, list[dict[object, torch.Tensor]]]) -> None:
    """A node that the pass has made anew takes over from the first call of the same operator that is gone."""
    kept = {id(node.meta.get(_PROMISES)) for node in graph.nodes}
    orphans = {promisee: [each for each in promises if id(each) not in kept] for promisee, promises in recorded.items()}
    for node in graph.nodes:
        if _PROMISES not in node.meta and (candidates := orphans.get(_promisee(node))):
            node.meta[_PROMISES] = candidates.pop(0)


def _view_as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    can_be_viewed = tensor.dtype.itemsize == dtype.itemsize or tensor.stride(-1) == 1
    return (tensor if can_be_viewed else tensor.contiguous()).view(dtype)


def _retrace(module: fx.GraphModule, node: fx.Node, retrace: Callable[..., None]) -> None:
    def example(argument: fx.Node, promised: torch.Tensor | None) -> object:
        value = argument.meta["val"]
        is_kept = isinstance(promised, torch.SymInt) or (
            promised is not None and differ_only_in_layout(value, promised)
        )
        return promised if is_kept else value

    if node.op == "call_method":
        node.op, node.target = "call_function", getattr(torch.Tensor, str(node.target))
    if node.target in (aten.view.default, aten._unsafe_view.default):
        # Its operand may have other strides now, which makes no difference to a kernel.
        retrace(node, aten.reshape.default, *map_promised(node, example))
    elif node.target is aten.view.dtype:
        retrace(node, _view_as_dtype, *map_promised(node, example))
    elif node.op == "call_function":
        retrace(node, node.target, *map_promised(node, example))
    elif node.op == "get_attr":
        retrace(node, operator.attrgetter(str(node.target)), (module,), {})
