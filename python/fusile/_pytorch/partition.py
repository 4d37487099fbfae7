"""Divides a joint graph into the forward and the backward, and so decides what is saved between them."""

# mypy: allow-untyped-calls, disable-error-code="attr-defined"

import dataclasses
import functools
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from fusile._fusile import lowered_operators

aten = torch.ops.aten

# Parts of the names of operators that fuse, but take too many passes or too much work to be computed twice.
_COSTLY = ("norm", "pool", "scatter", "index_", "cum", "upsample", "loss", "_foreach", "embedding_dense", "fusile")
# Their operands must be in memory, as a library's are.
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "convolution"}


def is_tangent(placeholder: fx.Node) -> bool:
    return placeholder.name.startswith("tangents")


@functools.cache
def _operator_classes() -> Any:
    """The partitioner knows only the operators that Inductor decomposes others into."""
    usual = partitioners.get_default_op_list()
    names = {name.rpartition(".")[0] for name in lowered_operators()}
    names -= _MATMULS
    packets = {name: getattr(aten, name) for name in sorted(names) if "." not in name and hasattr(aten, name)}
    cheap = [packet for name, packet in packets.items() if not any(part in name for part in _COSTLY)]
    return dataclasses.replace(
        usual,
        fusible_ops=usual.fusible_ops.union(packets.values()),
        recomputable_ops=usual.recomputable_ops.union(cheap),
        view_ops=usual.view_ops.union([aten.transpose, aten._unsafe_view, aten.detach]),
    )


def partition(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    # Left alone, the partitioner saves an input in place of its clone, even if the input is then overwritten.
    for clone in joint.graph.find_nodes(op="call_function", target=aten.clone.default):
        if clone.args[0].op == "placeholder" and not is_tangent(clone.args[0]):
            clone.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # A checkpoint that keeps its seeds need not keep and restore the generator's state.
    for seed in joint.graph.find_nodes(op="call_function", target=torch.ops.fusile.seeds.default):
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    classes = _operator_classes()
    # Its search for common subexpressions imports all of Inductor, and has merged random draws. Fusile does its own.
    with autograd_config.patch(cse=False), mock.patch.object(partitioners, "get_default_op_list", lambda: classes):
        return partitioners.min_cut_rematerialization_partition(joint, *arguments, **keywords)
