"""Calls of a custom operator, a branch or a region that writes to its operands.

Tracing wraps such a call in `auto_functionalized_v2`. That takes the *bases* of what is written, gives their new
contents, and describes each written operand as a view of a base. Its offsets count from the start of a storage, though
nothing guards where in that an input lies. Here they count from the base.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops import auto_functionalize
from torch._ops import OpOverload
from torch._prims_common import clone_preserve_strides
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

from fusile._fusile import Callee, Layout
from fusile._pytorch import UntraceableError
from fusile._pytorch.calls import layout_for
from fusile._pytorch.higher_order import FUNCTIONALISED, body_at, graph_modules
from fusile._pytorch.overlaps import are_apart, reach_of
from fusile._pytorch.sizes import example_of

# How the names of the keywords that describe a view end.
_OFFSET, _BASE = "_storage_offset", "_base_index"


def _is_read_alike(view: torch.Tensor, base: torch.Tensor) -> bool:
    return (view.dtype, view.is_conj(), view.is_neg()) == (base.dtype, base.is_conj(), base.is_neg())


def _base_or_self(view: torch.Tensor) -> Any:
    return view if (base := auto_functionalize.get_base(view)) is None else base


def describe_by_strides(
    usual: Callable[..., None], names: list[str], types: object, keywords: dict[str, Any], base_indices: object
) -> None:
    """In place of `usual`, whose slices are wrong unless the base starts its storage, and whose offsets may be those
    from before an earlier write."""
    usual(names, types, keywords, base_indices)
    written = {f"_{name}": keywords[name] for name in names}
    written |= {
        f"{prefix}_{k}": item
        for prefix, items in written.items()
        if isinstance(items, list | tuple)
        for k, item in enumerate(items)
    }
    written = {prefix: view for prefix, view in written.items() if isinstance(view, FunctionalTensor)}
    read = [each for each in pytree.tree_leaves(keywords) if isinstance(each, FunctionalTensor)]
    operands = [*read, *map(_base_or_self, written.values())]
    for prefix, view in written.items():
        base = _base_or_self(view)
        # Each base gets its own new contents, which its aliases do not see, or undo.
        if not all(_base_or_self(other) is base or are_apart(other, base) for other in operands):
            raise UntraceableError("an operator writes to a tensor that may overlap an operand with another base")
        if base is view:
            continue
        if not _is_read_alike(view, base):
            raise UntraceableError("an operator writes to a view that conjugates, negates or reinterprets its base")
        for part in ("alias", "slice_dim", "slice_start", "slice_end"):
            keywords.pop(f"{prefix}_{part}", None)
        now = view.from_functional()
        layout = {"size": now.size(), "stride": now.stride(), "storage_offset": now.storage_offset()}
        keywords.update({f"{prefix}_{part}": value for part, value in layout.items()})


def writes_to_view(node: fx.Node) -> bool:
    return node.target is FUNCTIONALISED and any(name.endswith(_OFFSET) for name in node.kwargs)


def refuse_offsets_in_writing_bodies(module: fx.GraphModule) -> None:
    """PyTorch runs such a body as it was traced, with offsets that hold only for operands that lie as they did then."""
    for call in module.graph.find_nodes(op="call_function", target=FUNCTIONALISED):
        held = (body_at(module, operand) for operand in call.all_input_nodes if operand.op == "get_attr")
        bodies = (each for body in held if isinstance(body, fx.GraphModule) for each in graph_modules(body))
        if any(writes_to_view(node) for body in bodies for node in body.graph.nodes):
            raise UntraceableError("a body writes to its operands, and a call within it writes to a view")


@dataclass(frozen=True)
class TracedOperand:
    value: Any
    # The node that it is a view of. Two inputs may share their traced storage, and yet not in a later call.
    root: fx.Node


def _lies_in(view: TracedOperand, base: TracedOperand) -> bool:
    """Tracing has refused those that lie partly in it."""
    if (
        view.root is not base.root
        or not isinstance(view.value, torch.Tensor)
        or not _is_read_alike(view.value, base.value)
    ):
        return False
    offset = view.value.storage_offset() - base.value.storage_offset()
    return bool(example_of(offset >= 0) and example_of(offset < reach_of(base.value)))


def prepare_mutating_call(
    op: Any, keywords: dict[str, Any], traced: dict[str, Any], integer: Callable[[Any], object]
) -> tuple[Callee, tuple[object, ...], dict[str, object]]:
    """What to call in the wrapper's place, and with what. Its `keywords` have been imported, as `integer` does."""
    bases, rest = traced["_all_bases"], dict(keywords)
    imported = rest.pop("_all_bases")

    def as_view_of_base(read: Any, operand: Any) -> object:
        """An operand that is only read must see what the call has written so far."""
        if isinstance(read, list):
            return list(map(as_view_of_base, read, operand))
        for position, base in enumerate(bases):
            if isinstance(read, TracedOperand) and _lies_in(read, base):
                view = read.value
                sizes, strides = ([integer(each) for each in numbers] for numbers in (view.shape, view.stride()))
                offset = integer(view.storage_offset() - base.value.storage_offset())
                return {"view": (position, sizes, strides, offset)}
        return operand

    for name, each in traced.items():
        if name.startswith("_") and name.endswith(_OFFSET):
            base = bases[rest[name.removesuffix(_OFFSET) + _BASE]].value
            rest[name] = integer((each.value if isinstance(each, TracedOperand) else each) - base.storage_offset())
        elif isinstance(op, OpOverload) and not name.startswith("_"):
            rest[name] = as_view_of_base(each, rest[name])
    if isinstance(op, OpOverload) and imported and all(base.is_held_by_kernels for base in imported):
        return _in_place_callee(op, len(imported)), (imported,), rest
    return _COPYING, (op, imported), rest


def _placed(bases: list[torch.Tensor], keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords, for the storages that the bases really lie in."""

    def resolved(operand: Any) -> Any:
        if isinstance(operand, list):
            return list(map(resolved, operand))
        if not isinstance(operand, dict):
            return operand
        position, sizes, strides, offset = operand["view"]
        return bases[position].as_strided(sizes, strides, bases[position].storage_offset() + offset)

    for name, value in keywords.items():
        if not name.startswith("_"):
            keywords[name] = resolved(value)
        elif name.endswith(_OFFSET):
            keywords[name] += bases[keywords[name.removesuffix(_OFFSET) + _BASE]].storage_offset()
    return keywords


def _run_on_copies(op: Any, bases: list[torch.Tensor], /, **keywords: Any) -> object:
    copies = list(map(clone_preserve_strides, bases))
    return auto_functionalize.auto_functionalized_v2_dense(op, (), _all_bases=copies, **_placed(copies, keywords))


_COPYING = Callee("higher_order.auto_functionalized_v2", _run_on_copies)


@functools.cache
def _in_place_callee(op: OpOverload, base_count: int) -> Callee:
    names, types = auto_functionalize.get_mutable_args(op)
    layout = layout_for(op)

    def run(bases: list[torch.Tensor], /, **keywords: Any) -> tuple[object, ...]:
        views = auto_functionalize.read_view_information_from_args(names, types, _placed(bases, keywords), bases)
        mutated = pytree.tree_map_only(auto_functionalize.ViewInfo, lambda view: view.regenerate_view(bases), views)
        if layout != Layout.CONTIGUOUS:
            result = op(**mutated, **keywords)
        else:
            stand_ins, keywords = pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, (mutated, keywords))
            result = op(**stand_ins, **keywords)
            for tensor, stand_in in zip(*map(pytree.tree_leaves, (mutated, stand_ins)), strict=True):
                if tensor is not stand_in:
                    tensor.copy_(stand_in)
        return result if isinstance(result, tuple) else (result,)

    return Callee(str(op), run, operand_layout=layout, may_alias=False, overwritten_count=base_count)
