"""Divides a joint graph into the forward and the backward, and so decides what is saved between them."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._functorch import partitioners
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy

from fusile._pytorch.patches import knowing_what_fuses
from fusile._pytorch.retracing import insert_call, tracing_like
from fusile._pytorch.sizes import is_known
from fusile._pytorch.writes import written_inputs

aten = torch.ops.aten


def is_tangent(placeholder: fx.Node) -> bool:
    return placeholder.name.startswith("tangents")


def must_save(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def must_recompute(node: fx.Node) -> None:
    """Unless the user's checkpoint has it saved."""
    if node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
        return
    # Where a later checkpoint reads an earlier one's result, that is saved. PyTorch 2.11 wants a number for each.
    node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=node.meta.get("ac_graph_id", -1))


def partition(
    state: Collection[object],
    prepare: Callable[[fx.Graph], None],
    joint: fx.GraphModule,
    *arguments: Any,
    num_fwd_outputs: int,
    **keywords: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """`state` describes the inputs that the caller may well write to before the backward, such as buffers.
    `prepare` may rewrite the joint graph, and say what is to be saved."""
    inputs = joint.graph.find_nodes(op="placeholder")
    unsaved = {node.name for node in inputs if node.meta.get("desc") in state and _eager_saves_nothing_of(node)}
    unguarded = _unguarded_results(joint.graph, num_fwd_outputs)
    prepare(joint.graph)
    joint.recompile()
    # Saving these takes a copy, so it is not free.
    static = keywords.get("static_lifetime_input_indices") or ()
    keywords["static_lifetime_input_indices"] = [k for k in static if inputs[k].name not in unsaved]
    # Left alone, the partitioner saves an input in place of what was computed from it, even if the input is then
    # overwritten: by the graph itself, or by AOTAutograd, which has the graph start from a clone.
    written = with_views(_overwritten_inputs(joint.graph))
    for reader in {user for view in written for user in view.users} - written:
        # A checkpointed batch norm can neither be saved whole nor be told not to run again. It reads copies.
        is_run_again = isinstance(reader.meta.get("val"), list | tuple) and "recompute" in reader.meta
        if reader.op == "call_function" and not _overwrites(reader) and not is_run_again:
            must_save(reader)
    for clone in joint.graph.find_nodes(op="call_function", target=aten.clone.default):
        if clone.args[0].op == "placeholder" and not is_tangent(clone.args[0]):
            must_save(clone)
    # A checkpoint that keeps its seeds need not keep and restore the generator's state.
    for seed in joint.graph.find_nodes(op="call_function", target=torch.ops.fusile.seeds.default):
        must_save(seed)
    with knowing_what_fuses():
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, *arguments, num_fwd_outputs=num_fwd_outputs, **keywords
        )
    exposed = [node for node in forward.graph.nodes if node.name in unsaved or node.name in unguarded]
    _save_copies_of(with_views([*exposed, *_overwritten_inputs(forward.graph)]), forward, backward, num_fwd_outputs)
    return forward, backward


def _overwrites(node: fx.Node) -> bool:
    """`x.data = y` is traced as one of the last two."""
    return getattr(node.target, "__name__", "").startswith(("copy_.", "set_.", "shallow_copy_data_."))


def is_in_backward(node: fx.Node) -> bool:
    return "backward" in node.meta.get("partitioner_tag", "")


def _overwritten_inputs(graph: fx.Graph) -> list[fx.Node]:
    writes = [node for node in graph.nodes if _overwrites(node) and not is_in_backward(node)]
    return [node.args[0] for node in writes if node.args[0].op == "placeholder"]


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(cast(fx.Node, node.args[0]))
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def base_of(node: fx.Node) -> fx.Node:
    """What it is a view of, or else itself."""
    return base_of(cast(fx.Node, node.args[0])) if _is_view(node) else node


def _unguarded_results(joint: fx.Graph, count: int) -> set[str]:
    """The tensors behind results that must not be saved as they are, since the caller may overwrite them: eager would
    allow that, or else AOTAutograd would not notice it, as it gives a view a version counter of its own."""
    names = set()
    results = [node for node in pytree.tree_leaves(joint.output_node().args)[:count] if isinstance(node, fx.Node)]
    for result in results:
        base = base_of(result)
        if base.op == "call_function" and (base not in results or not _is_read_again(base)):
            names.add(base.name)
    return names


def reachable(nodes: Iterable[fx.Node], next_to: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting.extend(next_to(node))
    return found


def with_views(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    return reachable(nodes, lambda node: (user for user in node.users if _is_view(user) and user.args[0] is node))


def _eager_saves_nothing_of(node: fx.Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not _is_read_again(node) and all(user.op != "output" for view in with_views([node]) for user in view.users)


def _is_read_again(node: fx.Node) -> bool:
    """By the backward, or by a checkpoint."""
    users = (user for view in with_views([node]) for user in view.users)
    readers = (user for user in users if not isinstance(user.meta.get("val"), torch.SymInt))
    return any(is_in_backward(user) or "recompute" in user.meta for user in readers)


def _save_copies_of(
    written: set[fx.Node], forward: fx.GraphModule, backward: fx.GraphModule, result_count: int
) -> None:
    """Where the partitioner saves one of these, as it may under a budget for memory whatever it is told."""
    output = forward.graph.output_node()
    outputs = list(cast(Sequence[Any], output.args[0]))
    # What the backward writes to must be the caller's own tensor.
    kept = {node.name for node in written_inputs(backward.graph)}
    for position, saved in enumerate(outputs):
        if position >= result_count and saved in written and saved.name not in kept:
            last_input = forward.graph.find_nodes(op="placeholder")[-1]
            outputs[position] = _copy_of(saved, (last_input if saved.op == "placeholder" else saved).next)
            output.args = (tuple(outputs),)
            forward.recompile()


def _copy_of(node: fx.Node, before: fx.Node) -> fx.Node:
    """With the same strides. What a dimension repeats is copied once."""
    whole, distinct = node.meta["val"], node
    repeating = [dim for dim, stride in enumerate(whole.stride()) if is_known(stride == 0)]
    for dim in repeating:
        distinct = insert_call(before, aten.slice.Tensor, distinct, dim, 0, 1)
    with node.graph.inserting_before(before):
        copy = node.graph.call_function(aten.copy.default, (distinct, distinct))
    with tracing_like([value := distinct.meta["val"]]) as retrace:
        retrace(copy, value.new_empty_strided, (value.shape, value.stride()), {})
    if not repeating:
        return copy
    sizes = [insert_call(before, aten.sym_size.int, node, dim) for dim in range(whole.dim())]
    return insert_call(before, aten.expand.default, copy, sizes)
