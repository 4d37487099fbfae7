"""Has autograd say which outputs the loss does not use, where it would hand the backward zeros for their gradients."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import SubclassGetAttrAOTOutput
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch.autograd.function import BackwardCFunction
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fusile._pytorch import Run

# How many calls AOTAutograd's wrappers may put between its autograd function and a compiled forward.
_MOST_FRAMES = 12


def leaving_unused_gradients_out(forward: Run) -> Run:
    """`forward`, after which the backward gets None for the gradient of each output that the loss does not use."""

    def run(arguments: list[Any]) -> object:
        context = _calling_context()
        if context is not None and _has_plain_gradients(context._forward_cls):
            context.set_materialize_grads(False)
            if "_compiled_autograd_key" not in vars(type(context)):
                type(context)._compiled_autograd_key = _key_for_compiled_autograd
        return forward(arguments)

    run._boxed_call = True
    return run


def _has_plain_gradients(function: Any) -> bool:
    """AOTAutograd must take a tensor subclass apart, and raises if the loss does not use one."""
    gradients = function.metadata.subclass_tangent_meta if function.maybe_subclass_metadata else ()
    return all(isinstance(each, PlainTensorMeta) for each in gradients)


def parts_of_subclasses(output: fx.Node) -> set[int]:
    """The positions of the results that AOTAutograd puts a tensor subclass together from. None cannot be one."""
    return {k for k, each in enumerate(output.meta.get("desc") or ()) if isinstance(each, SubclassGetAttrAOTOutput)}


def _calling_context() -> Any:
    """The `ctx` of AOTAutograd's function, which it does not pass on."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_varnames[:1] == ("ctx",):
            context = frame.f_locals["ctx"]
            is_aot = isinstance(context, BackwardCFunction) and hasattr(context._forward_cls, "maybe_subclass_metadata")
            return context if is_aot else None
        frame = frame.f_back
    return None


def _key_for_compiled_autograd(context: Any) -> object:
    """Compiled autograd asks for this before it traces the whole backward graph, for which it needs the zeros."""
    context.set_materialize_grads(True)
    return context._forward_cls._compiled_autograd_key(context)


def autograd_node_of(node: fx.Node) -> object:
    """Equal for the nodes that one function of autograd's was traced as. A sum of gradients belongs to none."""
    return node if node.meta.get("is_gradient_acc") or node.meta.get("seq_nr") is None else node.meta["seq_nr"]


def size_node(graph: fx.Graph, size: int | torch.SymInt) -> int | fx.Node:
    """Computes a traced size from the inputs of a backward graph, which has one for each symbol."""
    if isinstance(size, int) or size.node.expr.is_Integer:
        return int(size)
    tracer = fx.proxy.GraphAppendingTracer(graph)
    symbols = {
        value.node.expr: fx.Proxy(node, tracer)
        for node in graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("val"), torch.SymInt) and value.node.expr.is_Symbol
    }
    node: fx.Node = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr).node
    node.meta["val"] = size
    return node
