"""Graphs that AOTAutograd traces without complaint, but that would not give eager's results."""

import itertools
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fusile._pytorch import UntraceableError
from fusile._pytorch.higher_order import REGION, graph_modules
from fusile._pytorch.partition import base_of
from fusile._pytorch.retracing import values_of

_OF_INPUT = (OutputType.alias_of_input, OutputType.is_input)
_REMADE = (
    OutputType.alias_of_input,
    OutputType.alias_of_intermediate,
    OutputType.alias_of_intermediate_save_as_output,
    OutputType.alias_of_intermediate_base_is_user_output,
)


def refuse_if_traced_wrongly(
    module: fx.GraphModule, is_inference: bool, merges_inputs: bool, has_graph_pass: bool
) -> None:
    """Of the inference graph or the forward, while it is being traced."""
    context = torch._guards.TracingContext.try_get()
    metadata: Any = context and context.fw_metadata
    outputs, results = metadata.output_info if metadata else (), _results_of(module.graph)
    # AOTAutograd would make the view again, from another tensor than the one that it was traced from.
    if merges_inputs and any(output.output_type in _OF_INPUT for output in outputs):
        raise UntraceableError("it writes to inputs that overlap, and returns a view of one")
    # The parts of tensor subclasses put the two lists out of step.
    pairs = zip(outputs, results, strict=True) if len(outputs) == len(results) else itertools.product(outputs, results)
    for output, result in pairs:
        if not _is_remade_by_strides(output) or not isinstance(result, fx.Node):
            continue
        view, base = values_of([result, base_of(result)])
        if not isinstance(view, torch.Tensor) or not isinstance(base, torch.Tensor):
            continue
        if _takes_more_than_strides(view, base):
            raise UntraceableError("it returns a view of dynamic sizes that conjugates or reinterprets its base")
        # In these cases the result views a copy, whose offset says nothing of where in its storage the input lies.
        is_written = output.output_type in _OF_INPUT and metadata.input_info[output.base_idx].mutates_data
        if is_written and (not is_inference or has_graph_pass or base.is_complex()):
            raise UntraceableError("it writes to an input, and returns a view of that with dynamic sizes")
    if any(_regions_share_a_size(each.graph) for each in graph_modules(module)):
        raise UntraceableError("several uses of one region each save a size that depends on data")


def _is_remade_by_strides(output: Any) -> bool:
    """AOTAutograd makes a returned view again from its base. It replays the operators only if they take no symbol."""
    views = output.view_meta_sequence if autograd_config.view_replay_for_aliased_outputs else None
    return output.output_type in _REMADE and (views is None or any(view.has_symbolic_inputs for view in views.sequence))


def _results_of(graph: fx.Graph) -> list[Any]:
    """Without what is only saved for the backward."""
    output: Any = graph.output_node()
    pairs = zip(output.args[0], output.meta.get("desc") or (), strict=False)
    return [node for node, role in pairs if isinstance(role, PlainAOTOutput)]


def _takes_more_than_strides(view: torch.Tensor, base: torch.Tensor) -> bool:
    if (view.is_conj(), view.is_neg()) != (base.is_conj(), base.is_neg()):
        return True
    if base.is_complex() != view.is_complex():
        return view.dtype != base.dtype.to_real() or view.is_complex()
    return view.element_size() != base.element_size()


def _regions_share_a_size(graph: fx.Graph) -> bool:
    """A region is divided into its forward and backward once, so all its uses save such a size under one name."""
    seen: set[object] = set()
    for call in graph.find_nodes(op="call_function", target=REGION):
        given = {symbol for operand in call.all_input_nodes for symbol in _sizes_from_data(operand)}
        revealed = {symbol for result in call.users for symbol in _sizes_from_data(result)} - given
        if not seen.isdisjoint(revealed):
            return True
        seen |= revealed
    return False


def _sizes_from_data(node: fx.Node) -> set[object]:
    value = node.meta.get("val")
    return set(free_unbacked_symbols(value)) if isinstance(value, torch.Tensor | torch.SymInt) else set()
