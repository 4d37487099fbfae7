"""PyTorch's operators that take graphs."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.associative_scan import associative_scan_op, generic_associative_scan
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import generic_scan, scan_op
from torch._higher_order_ops.while_loop import while_loop_op, while_loop_stack_output_op

COND, WHILE, STACKING_WHILE = cond_op, while_loop_op, while_loop_stack_output_op
SCAN, MAP, ASSOCIATIVE_SCAN = scan_op, map_impl, associative_scan_op
REGION = invoke_subgraph
# It wraps an operator that writes to its operands.
FUNCTIONALISED = auto_functionalized_v2

# What eager runs, given a function for the body.
eager_scan: Any = generic_scan
eager_associative_scan: Any = generic_associative_scan


def body_at(module: fx.GraphModule, attribute: Any) -> fx.GraphModule:
    """What a `get_attr` node names."""
    body: fx.GraphModule = operator.attrgetter(attribute.target)(module)
    return body


def graph_modules(root: fx.GraphModule) -> list[fx.GraphModule]:
    """`root`, and the bodies in it at any depth."""
    return [each for each in root.modules() if isinstance(each, fx.GraphModule)]


def unknown_length(like: torch.Tensor) -> Any:
    """A new symbolic size, which may have any value."""
    shape_env = like.fake_mode.shape_env
    with shape_env.ignore_fresh_unbacked_symbols():
        length = shape_env.create_unbacked_symint()
    shape_env.constrain_symbol_range(length.node.expr, 0, 2**62)
    return length


def in_eager(module: fx.GraphModule) -> Callable[..., Any]:
    """One of Dynamo's graphs, with its regions as plain calls. PyTorch 2.11 differentiates them only while tracing."""
    for each in graph_modules(module):
        for node in each.graph.find_nodes(op="call_function", target=REGION):
            with each.graph.inserting_before(node):
                node.replace_all_uses_with(each.graph.call_module(node.args[0].target, node.args[2:]))
            each.graph.erase_node(node)
        each.recompile()
    return module.forward
