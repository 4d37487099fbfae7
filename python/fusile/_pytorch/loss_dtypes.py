"""The binary cross-entropy of logits has the dtype of its target, but PyTorch 2.11 traces it as promoting its operands.

A decomposition would come too late, since AOTAutograd settles the dtypes of the incoming gradients without those.
"""

import torch
from torch import fx
from torch.utils import _pytree as pytree

from fusile._pytorch.higher_order import graph_modules

_LOSSES = (
    torch.nn.functional.binary_cross_entropy_with_logits,
    torch.binary_cross_entropy_with_logits,
    torch.ops.aten.binary_cross_entropy_with_logits,
    torch.ops.aten.binary_cross_entropy_with_logits.default,
)


def _in_eager_dtype(loss: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if torch._C._are_functorch_transforms_active():  # under `vmap` eager promotes too
        return loss
    device = target.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return loss.to(torch.promote_types(target.dtype, torch.float32) if is_autocast else target.dtype)


def _is_relied_on(loss: fx.Node, bodies: list[fx.GraphModule]) -> bool:
    """Whether a node may have been given the traced `loss.dtype` as a constant, which a cast would contradict."""
    dtype = loss.meta["example_value" if "example_value" in loss.meta else "val"].dtype
    later = (node for body in bodies for node in body.graph.nodes if node.graph is not loss.graph or node > loss)
    return any(each is dtype for node in later for each in pytree.tree_leaves((node.args, node.kwargs)))


def correct_loss_dtypes(module: fx.GraphModule) -> None:
    """Rewrites a graph of Dynamo's or of `torch.export` in place, and the bodies in it."""
    bodies = graph_modules(module)
    for body in bodies:
        for loss in [node for node in body.graph.nodes if node.target in _LOSSES and not _is_relied_on(node, bodies)]:
            target = loss.args[1] if len(loss.args) > 1 else loss.kwargs["target"]
            with body.graph.inserting_after(loss):
                cast = body.graph.call_function(_in_eager_dtype)
            loss.replace_all_uses_with(cast, propagate_meta=True)
            cast.args = loss, target
            body.recompile()
