"""From Dynamo's graph to graphs of ATen operators."""

# mypy: allow-untyped-calls, disable-error-code="attr-defined"

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._decomp import decomposition_table
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.aot_autograd import aot_module_simplified
from torch._ops import HigherOrderOperator, OpOverload

from fusile._pytorch.partition import is_tangent, partition
from fusile._pytorch.saving import Run, for_dynamo, sharing_no_cache_entry
from fusile._pytorch.tensors import materialise
from fusile._pytorch.upsampling import keeping_upsampling_whole
from fusile._pytorch.writes import keeping_strides_of_written_tensors

POINTWISE = [
    op
    for op in decomposition_table
    if isinstance(op, OpOverload) and torch.Tag.pointwise in op.tags and not op._schema.is_mutable
]


@dataclass(frozen=True)
class Role:
    """What a graph's inputs are, by position. Users' saved functions name this class and its fields."""

    # Of a backward graph.
    gradients: Sequence[int] = ()
    # The parameters and buffers of an inference graph. None for any other graph.
    weights: Sequence[int] | None = None


def compile_through_aten(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    compile_graph: Callable[[fx.GraphModule, Role], Run],
    decompositions: Mapping[Any, Callable[..., object]],
) -> Callable[..., Any]:
    """Has AOTAutograd trace `module`, and `compile_graph` compile the inference graph, or the forward and backward."""
    if any(isinstance(argument, list | tuple | dict) for argument in example_inputs):
        again = functools.partial(compile_through_aten, compile_graph=compile_graph, decompositions=decompositions)
        return flatten_graph_inputs(module, example_inputs, again)

    pairs = zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=False)
    weights = {PlainAOTInput(position) for position, pair in enumerate(pairs) if _is_weight(*pair)}

    def inference(graph: fx.GraphModule, _: object) -> Run:
        inputs = (node.meta.get("desc") for node in graph.graph.find_nodes(op="placeholder"))
        return compile_graph(graph, Role(weights=[position for position, each in enumerate(inputs) if each in weights]))

    def forward(graph: fx.GraphModule, _: object) -> Run:
        # No saved tensor is overwritten, so `retain_graph` need not be refused.
        if (context := torch._guards.TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
        return compile_graph(graph, Role())

    def backward(graph: fx.GraphModule, _: object) -> Run:
        placeholders = graph.graph.find_nodes(op="placeholder")
        return compile_graph(graph, Role([position for position, node in enumerate(placeholders) if is_tangent(node)]))

    # From this, Dynamo's optimiser for DDP learns that the result's first call gives fake tensors, and makes that call.
    counters["aot_autograd"]["total"] += 1
    compilers: dict[str, Any] = {
        "inference_compiler": inference,
        "fw_compiler": forward,
        "bw_compiler": torch._dynamo.disable(backward),
    }
    with keeping_upsampling_whole(), keeping_strides_of_written_tensors(), sharing_no_cache_entry():
        compiled = aot_module_simplified(
            module,
            example_inputs,
            **compilers,
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )
    return for_dynamo(torch._dynamo.disable(compiled))


def _is_weight(placeholder: fx.Node, example: object) -> bool:
    source = getattr(placeholder, "_dynamo_source", None)
    return isinstance(example, torch.nn.Parameter) or bool(source and is_from_unspecialized_param_buffer_source(source))


def taking_gradients(function: Run, positions: Sequence[int]) -> Run:
    """`function`, for autograd to call with gradients at these positions."""
    if not positions:
        return function

    def run(arguments: list[Any]) -> object:
        # Nothing guards a gradient against being a lazily negated view.
        for position in positions:
            if isinstance(arguments[position], torch.Tensor):
                arguments[position] = materialise(arguments[position])
        return function(arguments)

    untraced: Run = torch._dynamo.disable(run)
    untraced._boxed_call = True
    return untraced


def decompositions_of(ops: Sequence[OpOverload]) -> dict[Any, Callable[..., object]]:
    return {op: decomposition_table[op] for op in ops}


def positional_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if not argument.kwarg_only]


def has_higher_order_operator(module: fx.GraphModule) -> bool:
    return any(isinstance(node.target, HigherOrderOperator) for node in module.graph.nodes)
