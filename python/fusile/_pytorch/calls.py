"""What the nodes of an ATen graph call."""

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._higher_order_ops import wrap
from torch._library.custom_ops import _maybe_get_opdef
from torch._library.utils import get_layout_constraint_tag
from torch._ops import HigherOrderOperator, OpOverload

from fusile._fusile import Callee, Layout

aten = torch.ops.aten


_LAYOUTS = {torch.Tag.flexible_layout: Layout.ANY, torch.Tag.needs_contiguous_strides: Layout.CONTIGUOUS}
# A capture that fails can leave PyTorch's generator unusable, so only calls that never wait for the GPU are tried.
_ONLY_QUEUES_WORK = re.compile(
    r"aten::((add|b|badd|_scaled_|_int_)?b?mm|convolution(_backward)?|_scaled_dot_product_\w+|sort|topk"
    r"|native_dropout(_backward)?|rand(n|int)?(_like)?|uniform|normal_functional|_assert_async)"
)
# A schema gives the defaults of these types as numbers. One that is not listed becomes an opaque argument.
_ENUM_DEFAULTS: dict[str, dict[object, object]] = {
    "ScalarType": {4: torch.int64},
    "MemoryFormat": {0: torch.contiguous_format},
    "Layout": {0: torch.strided},
}


CHECKPOINT = wrap.tag_activation_checkpoint
ENCODER_LAYER = torch._transformer_encoder_layer_fwd


def operators(names: str) -> list[Any]:
    """Of ATen's, named as in the compiler's rules: "relu add.Tensor"."""
    return [operator.attrgetter(name if "." in name else f"{name}.default")(aten) for name in names.split()]


def named_arguments(op: OpOverload, arguments: Sequence[object], keywords: Mapping[str, object]) -> dict[str, Any]:
    parameters = op._schema.arguments
    given = {parameter.name: argument for parameter, argument in zip(parameters, arguments, strict=False)}
    return {**{parameter.name: _default(parameter) for parameter in parameters}, **given, **keywords}


@functools.cache
def callee(target: Any, wrapped: OpOverload | None = None) -> Callee:
    """`wrapped` is the custom operator that a higher-order one calls."""
    if isinstance(target, HigherOrderOperator):
        layout = Layout.CONTIGUOUS if wrapped and layout_for(wrapped) == Layout.CONTIGUOUS else Layout.EXACT
        return Callee(f"higher_order.{target.name()}", target, operand_layout=layout)
    if not isinstance(target, OpOverload):
        is_arithmetic = getattr(target, "__module__", None) in ("_operator", "math", "builtins", "torch")
        return Callee(target.__name__, target, has_effects=not is_arithmetic)
    schema = target._schema
    is_aten = target.namespace in ("aten", "mkldnn")
    # Another library's operator may be a collective, whose order matters.
    is_pure = (is_aten or target.namespace in ("prims", "fusile")) and bool(schema.returns) and not schema.is_mutable
    has_effects = not is_pure or torch.Tag.nondeterministic_seeded in target.tags
    layout = layout_for(target)
    # Views depend on their operand's strides, and attention wants the padded rows that it was traced with.
    sees_storage = target.is_view or any(word in schema.name for word in ("view", "as_strided"))
    if sees_storage or "attention" in schema.name:
        layout = Layout.EXACT
    return Callee(
        str(target),
        target._op if is_aten else target,
        is_aten=is_aten,
        has_effects=has_effects,
        operand_layout=layout,
        parameters=[(argument.name, _default(argument)) for argument in schema.arguments],
        # Only `torch.library.custom_op` checks that a result is no view of an operand.
        may_alias=sees_storage if is_aten else _maybe_get_opdef(target) is None,
        # `x.set_(y)` and `x.data = y` leave the caller's tensor on the memory of an operand.
        keeps_operands=not is_aten or schema.name in ("aten::set_", "aten::shallow_copy_data_"),
        only_queues_work=bool(_ONLY_QUEUES_WORK.fullmatch(schema.name)),
    )


def layout_for(op: OpOverload) -> Layout:
    return _LAYOUTS.get(get_layout_constraint_tag(op), Layout.EXACT)


def _wrapped_operator(target: object, arguments: Sequence[object]) -> OpOverload | None:
    if not isinstance(target, HigherOrderOperator):
        return None
    return next((argument for argument in arguments[:2] if isinstance(argument, OpOverload)), None)


def custom_operator(node: fx.Node) -> object:
    """What the node calls, if that is opaque code, which may depend on the strides that it is handed."""
    if isinstance(node.target, HigherOrderOperator):
        return _wrapped_operator(node.target, node.args) or node.target
    is_custom = isinstance(node.target, OpOverload) and node.target.namespace not in ("aten", "prims", "fusile")
    return node.target if is_custom else None


def is_in_flight(node: fx.Node) -> bool:
    """Whether the node gives what a collective is still writing, and the graph does nothing with it but wait."""

    def is_wait(user: fx.Node) -> bool:
        return str(user.target).endswith("c10d_functional.wait_tensor.default")

    def only_waits(user: fx.Node) -> bool:
        return is_wait(user) or (user.target is operator.getitem and all(map(is_wait, user.users)))

    is_collective = isinstance(node.target, OpOverload) and "c10d_functional" in node.target.namespace
    return is_collective and not is_wait(node) and all(map(only_waits, node.users))


def prepare_call(target: Any, arguments: Any, keywords: Any) -> tuple[Callee, tuple[object, ...], dict[str, object]]:
    """What to call for a node, and with what."""
    # PyTorch adds these after decompositions have run, when it turns Python floats into tensors.
    if target is torch.ops.prims.convert_element_type.default and len(arguments) == 2:
        return callee(aten._to_copy.default), arguments[:1], {"dtype": arguments[1]}
    return callee(target, _wrapped_operator(target, arguments)), arguments, keywords


def _default(argument: Any) -> object:
    names = _ENUM_DEFAULTS.get(str(argument.real_type).removeprefix("Optional[").removesuffix("]"))
    value = argument.default_value
    return value if names is None or value is None else names.get(value, ...)
