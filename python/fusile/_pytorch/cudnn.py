"""Keeps cuDNN's backward of attention from reusing a plan that was made for another layout.

PyTorch 2.11 keys those plans by the strides of the queries, keys and values, and not of the result's gradient. If that
is a graph's tangent, AOTAutograd copies it to the traced layout. An earlier call from eager may have had another.
"""

import operator
from typing import Any

import torch
from torch import fx

from fusile._pytorch.partition import base_of, is_tangent
from fusile._pytorch.retracing import insert_call
from fusile._pytorch.sizes import is_known_contiguous

aten = torch.ops.aten
_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
_GRADIENT, _QUERIES, _RESULT = 0, 1, 4
PLANS_KNOW_THE_GRADIENT = torch.__version__ >= "2.16"


def _may_have_been_copied(gradient: fx.Node) -> bool:
    """A contiguous tangent that is viewed as heads nearly always came that way."""
    tangent = base_of(gradient)
    return is_tangent(tangent) and (
        is_known_contiguous(gradient.meta["val"]) or not is_known_contiguous(tangent.meta["val"])
    )


def give_tangents_their_own_plans(joint: fx.Graph) -> None:
    """Those for contiguous queries, results and gradients."""
    if PLANS_KNOW_THE_GRADIENT:
        return
    for call in joint.find_nodes(op="call_function", target=_BACKWARD):
        arguments: list[Any] = list(call.args)
        queries = arguments[_QUERIES]
        if not _may_have_been_copied(arguments[_GRADIENT]) or is_known_contiguous(arguments[_RESULT].meta["val"]):
            continue
        for k in (_GRADIENT, _QUERIES, _RESULT):
            arguments[k] = insert_call(call, aten.clone.default, arguments[k], memory_format=torch.contiguous_format)
        other = insert_call(call, _BACKWARD, *arguments, **call.kwargs)
        for old in list(call.users):
            new = insert_call(old, operator.getitem, other, old.args[1])
            if old.args[1] == 0:
                new = insert_call(old, aten.copy.default, insert_call(old, aten.empty_like.default, queries), new)
            old.replace_all_uses_with(new)
            joint.erase_node(old)
        joint.erase_node(call)
