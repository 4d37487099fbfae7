"""From Dynamo's graph to graphs of ATen operators."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch import fx
from torch._decomp import decomposition_table, meta_table
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.aot_autograd import aot_module_simplified
from torch._ops import HigherOrderOperator, OpOverload

from fusile._pytorch import Run, is_saving
from fusile._pytorch.partition import is_tangent, partition
from fusile._pytorch.patches import caching_as, take_donated_inputs, tracing_exactly
from fusile._pytorch.saved_graph import SavedGraph
from fusile._pytorch.trace_cache import CachedTrace, Key
from fusile._pytorch.writes import written_inputs

POINTWISE = [
    op
    for op in decomposition_table
    if isinstance(op, OpOverload) and torch.Tag.pointwise in op.tags and not op._schema.is_mutable
]


_Compile = Callable[[fx.GraphModule, "Role"], Run]
_MERGED_INPUTS = (descriptors.SyntheticBaseAOTInput, descriptors.ViewBaseAOTInput)


@dataclass(frozen=True)
class Role:
    """What a graph's inputs are, by position. Users' saved functions name this class and its fields."""

    # Of a backward graph.
    gradients: Sequence[int] = ()
    # The parameters and buffers of an inference graph. None for any other graph.
    weights: Sequence[int] | None = None
    # The inputs that AOTAutograd copies a result into. A graph writes to the other mutated ones itself.
    written_afterwards: Sequence[int] = ()
    # Of a backward graph: the saved tensors that the user has never seen.
    donated: Sequence[int] = ()

    @property
    def is_forward(self) -> bool:
        return not self.gradients and self.weights is None


class Rules(NamedTuple):
    """How a graph is to be traced."""

    decompositions: Mapping[Any, Callable[..., object]]
    # It sees the joint graph before that is divided into the forward and the backward.
    prepare_joint: Callable[[fx.Graph], None]
    # Given the inference graph or the forward, whether it is the former, and whether it merges inputs, it may raise.
    check: Callable[[fx.GraphModule, bool, bool], None] = lambda *_: None


class Traced(NamedTuple):
    """A compiled graph of Dynamo's."""

    run: Callable[..., Any]
    # Whether it writes to an input.
    writes: bool
    # Whether inputs that overlap were traced as views of one tensor, at the offsets that they had.
    merges_inputs: bool


def compile_through_aten(
    module: fx.GraphModule, examples: Sequence[object], compile_graph: _Compile, rules: Rules, key: Key | None
) -> Traced:
    """Has AOTAutograd trace `module`, and `compile_graph` compile the inference graph, or the forward and backward.

    With a `key`, the trace is taken from the cache, or added to it.
    """
    if any(isinstance(argument, list | tuple | dict) for argument in examples):

        def compile_flat(flat: Any, inputs: Sequence[object]) -> Callable[..., Any]:
            return _trace(flat, inputs, compile_graph, rules, set(), None).run

        # Compiled autograd hands its lists over, so no call can be repeated with them.
        return Traced(flatten_graph_inputs(module, examples, compile_flat), writes=False, merges_inputs=False)

    weights = set(map(descriptors.PlainAOTInput, weights_of(module, examples)))
    return _trace(module, examples, compile_graph, rules, weights, key)


def weights_of(module: fx.GraphModule, examples: Sequence[object]) -> list[int]:
    pairs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=False)
    return [position for position, pair in enumerate(pairs) if _is_weight(*pair)]


def _trace(
    module: Any,
    examples: Sequence[object],
    compile_graph: _Compile,
    rules: Rules,
    weights: Set[object],
    key: Key | None,
) -> Traced:
    writes = merges_inputs = False
    donated: Sequence[int] = ()
    constant = (k for k, each in enumerate(examples) if not getattr(each, "requires_grad", True))
    state = {*weights, *map(descriptors.PlainAOTInput, constant)}

    def compile_traced_or_cached(graph: fx.GraphModule, role: Role) -> Run:
        nonlocal writes
        if not role.gradients:
            writes = bool(role.written_afterwards or written_inputs(graph.graph))
        return compile_graph(graph, role)

    entry = CachedTrace(module, key, compile_traced_or_cached) if key or is_saving() else None
    compile_traced = entry.compile_and_keep if entry and key else compile_traced_or_cached

    def compile_first(graph: fx.GraphModule, is_inference: bool) -> Run:
        nonlocal donated, merges_inputs
        donated = take_donated_inputs()
        inputs = [node.meta.get("desc") for node in graph.graph.find_nodes(op="placeholder")]
        outputs = map(_whole, graph.graph.output_node().meta.get("desc") or ())
        copied_into = {each.mutated_input for each in outputs if isinstance(each, descriptors.InputMutationAOTOutput)}
        role = Role(
            weights=[position for position, each in enumerate(inputs) if each in weights] if is_inference else None,
            written_afterwards=[position for position, each in enumerate(inputs) if _whole(each) in copied_into],
        )
        merges_inputs = any(isinstance(each, _MERGED_INPUTS) for each in inputs)
        rules.check(graph, is_inference, merges_inputs)
        return compile_traced(graph, role)

    def backward(graph: fx.GraphModule, _: object) -> Run:
        gradients = [k for k, node in enumerate(graph.graph.find_nodes(op="placeholder")) if is_tangent(node)]
        return compile_traced(graph, Role(gradients, donated=donated))

    def forward(graph: fx.GraphModule, _: object) -> Any:
        return compile_first(graph, is_inference=False)

    compilers: dict[str, Any] = {
        "inference_compiler": lambda graph, _: compile_first(graph, is_inference=True),
        # AOTAutograd consults its cache only for a compiler of this class.
        "fw_compiler": SerializableAOTDispatchCompiler(SavedGraph, forward) if entry else forward,
        "bw_compiler": torch._dynamo.disable(backward),
    }
    with tracing_exactly(), caching_as(entry) if entry else contextlib.nullcontext():
        compiled = aot_module_simplified(
            module,
            examples,
            **compilers,
            partition_fn=functools.partial(partition, state, rules.prepare_joint),
            decompositions=dict(rules.decompositions),
            keep_inference_input_mutations=True,
        )
    if entry and key:
        entry.store(examples, writes)
    run = torch._dynamo.disable(compiled)
    # PyTorch 2.11 saves only what is of this class, and wraps only its own backends' results in it.
    return Traced(BundledAOTAutogradSerializableCallable(run) if is_saving() else run, writes, merges_inputs)


def _whole(descriptor: Any) -> Any:
    """What describes a tensor subclass, given what describes one of the tensors inside it."""
    while isinstance(descriptor, descriptors.SubclassGetAttrAOTInput | descriptors.SubclassGetAttrAOTOutput):
        descriptor = descriptor.base
    return descriptor


def _is_weight(placeholder: fx.Node, example: object) -> bool:
    source = getattr(placeholder, "_dynamo_source", None)
    return isinstance(example, torch.nn.Parameter) or bool(source and is_from_unspecialized_param_buffer_source(source))


def decompositions_of(ops: Sequence[OpOverload]) -> dict[Any, Callable[..., object]]:
    return {op: decomposition_table[op] for op in ops}


def empty_results(op: OpOverload, arguments: Sequence[object], keywords: Mapping[str, object]) -> list[Any]:
    """Laid out as the operator's own, for a decomposition that must not trace the operator itself."""
    return list(meta_table[op](*arguments, **keywords))


def positional_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if not argument.kwarg_only]


def has_higher_order_operator(module: fx.GraphModule) -> bool:
    return any(isinstance(node.target, HigherOrderOperator) for node in module.graph.nodes)
