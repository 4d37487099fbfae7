"""Has writes traced as eager makes them.

Tracing turns `x.tril_()` into `x = x.tril()`, and from there on `x` has whatever strides that result has. It also takes
no notice of memory that overlaps.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusile._pytorch import UntraceableError, overlaps
from fusile._pytorch.sizes import is_known


def written_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The placeholders that an ATen graph ends by copying into."""
    return {node.args[0] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)}


def _laid_out_like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if old.layout != torch.strided or new.layout != torch.strided or old.dim() != new.dim():
        return new
    if not torch.can_cast(new.dtype, old.dtype):
        raise UntraceableError(f"it writes a result of {new.dtype} to a tensor of {old.dtype}")
    is_resized = not all(is_known(before == after) for before, after in zip(old.shape, new.shape, strict=True))
    is_kept = all(is_known(before == after) for before, after in zip(old.stride(), new.stride(), strict=True))
    repeats = any(is_known(stride == 0) for stride in old.stride())
    return new if is_resized or is_kept or repeats else torch.ops.aten.copy.default(old, new)


def _family(op: Any) -> str:
    """The same for `normal_`, `normal.out` and `normal_functional`."""
    return str(op.overloadpacket.__name__.removesuffix("_functional").removesuffix("_"))


class _Replacing(TorchDispatchMode):
    """Sees what one write is traced as: the operator that makes the new values, among views and updates of bases."""

    def __init__(self, write: Any, old: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._family = _family(write)
        self._old = old

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not self._old or _family(op) != self._family:
            return result
        old, self._old = self._old, ()
        new, structure = pytree.tree_flatten(result)
        return structure.unflatten(map(_laid_out_like, old, new)) if len(old) == len(new) else result


def _targets(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What an in-place or `out=` operator of ATen's writes to."""
    if not op._schema.is_mutable or op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return []
    out = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out]
    return pytree.tree_leaves(out or (args[0] if op._schema.arguments[0].is_write else []))


def functionalise_exactly(usual: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """In place of `usual`, which is how FunctionalTensorMode dispatches."""
    targets = _targets(op, args, kwargs)
    # A composite operator comes back here in its parts.
    if not targets or not all(isinstance(target, FunctionalTensor) for target in targets) or op._can_decompose():
        result = usual(mode, op, types, args, kwargs)
        overlaps.note_views(op, args, result)
        return result
    overlaps.refuse_unless_traceable(op, targets, (args, kwargs))
    if any(overlaps.source_of(target) is not None for target in targets):
        with mode:
            return overlaps.write_through_copies(op, targets, args, kwargs or {})
    # A view whose base has been written to is made again when it is next used, which must not pass for the write.
    pytree.tree_map_only_(FunctionalTensor, torch._sync, (args, kwargs))
    with _Replacing(op, [torch._from_functional_tensor(target.elem) for target in targets]):
        return usual(mode, op, types, args, kwargs)
