"""Writes to memory that overlaps, which tracing gets wrong or lets pass where eager refuses them.

Tracing undoes `expand` and `unfold` by summing, so a write through such a view would count once for each repeat, and an
infinity would become NaN. Here it is made through `as_strided` instead.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_unbacked_symbols, sym_eq
from torch.utils import _pytree as pytree

from fusile._pytorch import UntraceableError
from fusile._pytorch.sizes import example_of, is_known
from fusile._pytorch.tensors import storage_of

aten = torch.ops.aten

_SUMMED_VIEWS = (aten.expand.default, aten.unfold.default)
# What they write to an element does not depend on how often they come to it.
_FILLS = (aten.fill_, aten.zero_)
# They read other elements than the one that they write, so not even the destination itself may be an operand.
_NOT_ELEMENTWISE = re.compile("index|scatter|gather|take|put|cat|stack|masked_select|mm|mv|cross")


def source_of(view: torch.Tensor) -> torch.Tensor | None:
    """If the view comes from one that may repeat elements, the last tensor before that."""
    return getattr(view, "_fusile_source", None)


def note_views(op: Any, args: Sequence[Any], result: object) -> None:
    """Must see every traced operator."""
    if not getattr(op, "is_view", False) or not args or not _is_traced(args[0]):
        return
    source = source_of(args[0])
    for view in filter(_is_traced, pytree.tree_leaves(result)):
        if view is not args[0] and (source is not None or op in _SUMMED_VIEWS or repeats(args[0]) or repeats(view)):
            view._fusile_source = args[0] if source is None else source


def refuse_unless_traceable(op: Any, targets: Sequence[torch.Tensor], arguments: Any) -> None:
    args, kwargs = arguments
    for position, target in enumerate(targets):
        if not _is_traced(target):
            continue
        source = source_of(target)
        if source is not None and (repeats(source) or source.dtype != target.dtype):
            raise UntraceableError(f"{op} writes to a view of a tensor whose elements share memory")
        # Each position of a `_foreach_` operator is a write of its own.
        is_foreach = op.__name__.startswith("_foreach")
        own = [each[position] if is_foreach and isinstance(each, list | tuple) else each for each in args]
        operands = [each for each in pytree.tree_leaves((own, kwargs)) if _is_traced(each)]
        meets_itself = repeats(target) if source is None else _may_overlap_itself(target, _long_dims(target))
        shares = sum(storage_of(each.elem) == storage_of(target.elem) for each in operands) > 1
        if meets_itself and (op.overloadpacket not in _FILLS or shares):
            raise UntraceableError(f"{op} writes to a tensor whose elements share memory")
        is_elementwise = not _NOT_ELEMENTWISE.search(op.__name__)
        if sum(_clashes(target, operand, is_elementwise) for operand in operands) > (0 if is_elementwise else 1):
            raise UntraceableError(f"{op} writes to a tensor that overlaps another of its operands")


def write_through_copies(
    op: Any, targets: Sequence[torch.Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Has `op` write to a plain view of a copy of each target's source, and then copies that back."""
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    stand_ins, originals = {}, {}
    for target in targets:
        if (source := source_of(target)) is None:
            continue
        if id(source) not in copies:
            copies[id(source)] = source, _flat_copy(source)
        pairs = zip(target.shape, target.stride(), strict=True)
        sizes = [torch.sym_min(size, 1) if is_known(stride == 0) else size for size, stride in pairs]
        offset = _offset_of(target) - _offset_of(source)
        view = copies[id(source)][1].as_strided(sizes, target.stride(), offset)
        view._fusile_source = None
        stand_ins[id(target)], originals[id(view)] = view, target
    args, kwargs = pytree.tree_map(lambda each: stand_ins.get(id(each), each), (args, kwargs))
    result = op(*args, **kwargs)
    for source, memory in copies.values():
        is_flat = is_contiguous_or_false(source)
        source.copy_(memory.view(source.shape) if is_flat else memory.as_strided(source.shape, source.stride()))
    return pytree.tree_map(lambda each: originals.get(id(each), each), result)


def _flat_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Of its memory, gaps included. Tracing can write through `as_strided` only to a tensor that has none."""
    if is_contiguous_or_false(tensor):
        return tensor.view(-1).clone()
    memory = tensor.new_empty(0 if is_known(tensor.numel() == 0) else reach_of(tensor))
    memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor)
    return memory


def _is_traced(value: object) -> bool:
    return isinstance(value, FunctionalTensor) and value.layout == torch.strided


def _offset_of(tensor: Any) -> Any:
    """A write may move the traced storage. The tensor's own answer is from when it was made."""
    return tensor.from_functional().storage_offset()


def _long_dims(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The size and the stride of each dimension that may have several elements."""
    return [dim for dim in zip(tensor.shape, tensor.stride(), strict=True) if not is_known(dim[0] <= 1)]


def reach_of(tensor: torch.Tensor) -> int:
    """The number of elements from the first to the last."""
    return 1 + sum((size - 1) * stride for size, stride in _long_dims(tensor))


def _bytes_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Where in its storage the tensor starts and ends."""
    start = _offset_of(tensor) * tensor.element_size()
    return start, start + reach_of(tensor) * tensor.element_size()


def are_apart(first: Any, second: Any) -> bool:
    """Of two tensors that are being traced. Where sizes decide, it adds a guard."""
    if not _is_traced(first) or not _is_traced(second) or storage_of(first.elem) != storage_of(second.elem):
        return True
    (start, end), (other_start, other_end) = map(_bytes_of, (first, second))
    return bool(guard_or_false(end <= other_start) or guard_or_false(other_end <= start))


def repeats(tensor: torch.Tensor) -> bool:
    """Whether elements seem to share memory at the example's sizes. It adds no guard."""
    if has_free_unbacked_symbols(tensor):
        return any(is_known(stride == 0) for _, stride in _long_dims(tensor))
    dims: Any = [(example_of(size), example_of(stride)) for size, stride in _long_dims(tensor) if example_of(size) != 1]
    return _may_overlap_itself(tensor, dims)


def _may_overlap_itself(tensor: torch.Tensor, dims: list[tuple[int, int]]) -> bool:
    reach = 1
    for size, stride in sorted(dims, key=lambda dim: cast(int, example_of(dim[1]))):
        if not guard_or_false(stride >= reach):
            return not is_known(tensor.numel() == 0)
        reach += (size - 1) * stride
    return False


def _clashes(target: torch.Tensor, operand: torch.Tensor, is_elementwise: bool) -> bool:
    """By eager's rule, which looks only at tensors that have no gaps. Where sizes decide, it adds a guard."""
    if target is operand:
        return not is_elementwise
    if storage_of(target.elem) != storage_of(operand.elem):
        return False
    for tensor in (target, operand):
        if repeats(tensor) or not guard_or_false(reach_of(tensor) == tensor.numel()):
            return False
    (start, end), (other_start, other_end) = map(_bytes_of, (target, operand))
    if guard_or_false(sym_eq((start, end, target.stride()), (other_start, other_end, operand.stride()))):
        return not is_elementwise
    return bool(guard_or_false(start < other_end) and guard_or_false(other_start < end))
