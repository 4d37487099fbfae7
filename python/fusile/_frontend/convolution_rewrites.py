"""Rewrites of convolutions and their weights. What they add to prepare a frozen weight is folded afterwards."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusile import _pytorch

aten = torch.ops.aten

Retrace = Callable[..., None]
_PREPARES = "fusile_prepares"


def is_preparation(node: fx.Node) -> bool:
    return _PREPARES in node.meta


def _prepare(before: fx.Node, retrace: Retrace, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, arguments)
    node.meta[_PREPARES] = True
    retrace(node, function, fx.map_arg(arguments, lambda each: each.meta["val"]), {})
    return node


def _scale_of(gain: torch.Tensor | None, variance: torch.Tensor, epsilon: float) -> torch.Tensor:
    return (1 if gain is None else gain.double()) * (variance.double() + epsilon).rsqrt()


def _scaled_filters(filters: torch.Tensor, gain: torch.Tensor | None, variance: torch.Tensor, epsilon: float) -> object:
    scale = _scale_of(gain, variance, epsilon).view(-1, *[1] * (filters.dim() - 1))
    return torch.empty_like(filters).copy_(filters * scale)


def _shifted_bias(
    filters: torch.Tensor,
    bias: torch.Tensor | None,
    gain: torch.Tensor | None,
    shift: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    epsilon: float,
) -> object:
    centred = (0 if bias is None else bias.double()) - mean.double()
    total = centred * _scale_of(gain, variance, epsilon) + (0 if shift is None else shift.double())
    return total.view(-1, *[1] * (filters.dim() - 2)).to(filters.dtype)


def fold_batch_norms(graph: fx.Graph, constants: set[fx.Node], retrace: Retrace) -> None:
    """The new bias is added apart, since that fuses with what follows, and a library would take another pass for it."""
    for norm in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        convolution: Any = norm.args[0]
        if convolution.target is not aten.convolution.default or len(convolution.users) > 1 or len(norm.users) != 1:
            continue
        (result,) = norm.users
        gain, shift, mean, variance, _, epsilon = norm.args[1:]
        _, filters, bias, _, _, _, is_transposed, *_ = convolution.args
        weights = {filters, bias, gain, shift, mean, variance} - {None}
        if is_transposed or result.target is not operator.getitem or result.args[1] != 0 or not weights <= constants:
            continue
        # The norm's weights may be made after the convolution, as they are by a cast.
        norm.prepend(convolution)
        convolution.update_arg(1, _prepare(convolution, retrace, _scaled_filters, filters, gain, variance, epsilon))
        convolution.update_arg(2, None)
        bias = _prepare(convolution, retrace, _shifted_bias, filters, bias, gain, shift, mean, variance, epsilon)
        result.target, result.args = aten.add.Tensor, (convolution, bias)
        result.meta["stack_trace"] = norm.meta.get("stack_trace")
        graph.erase_node(norm)


def _channels_last(filters: torch.Tensor) -> torch.Tensor:
    return filters.clone(memory_format=torch.channels_last)


def lay_out_filters(graph: fx.Graph, constants: set[fx.Node], retrace: Retrace) -> None:
    """Gives each filter the layout that the library would otherwise copy it into on every call."""
    for convolution in graph.find_nodes(op="call_function", target=aten.convolution.default):
        arguments: Any = convolution.args
        image, filters, bias, stride, padding, dilation, is_transposed, _, groups = arguments
        traced = filters.meta["val"]
        # One of a single pixel is a matrix, which may get a generated product.
        if filters not in constants or is_transposed or traced.dim() != 4 or traced.shape[2:] == (1, 1):
            continue
        # It will be folded whole, and views of its result rely on the traced layout.
        if convolution in constants:
            continue
        window = (padding, stride, dilation, groups)
        is_symbolic = any(isinstance(each, fx.Node) for each in (*padding, *stride, *dilation, groups))
        if is_symbolic or not _pytorch.onednn.can_pack_for(image.meta["val"]):
            convolution.update_arg(1, _prepare(convolution, retrace, _channels_last, filters))
            continue
        with graph.inserting_before(convolution):
            packed = graph.call_function(_pytorch.onednn.pack, (filters, *window, list(image.meta["val"].shape)))
        packed.meta.update({"val": ..., _PREPARES: True})
        convolution.target = _pytorch.onednn.convolution()
        convolution.args = (image, packed, None, *window, "none", [], None)
        if bias is not None:  # oneDNN would ignore its strides
            _add_after(convolution, bias, retrace)


def _takes_a_pass_for_its_bias(convolution: fx.Node) -> bool:
    """Those that go to cuDNN do. ATen's own depthwise kernels start from the bias, and round once."""
    arguments: Any = convolution.args
    result, filters, bias = convolution.meta["val"], arguments[1].meta["val"], arguments[2]
    if bias is None or not result.is_cuda or (bias.meta["val"].dtype, bias.meta["val"].dim()) != (result.dtype, 1):
        return False
    is_depthwise = arguments[8] != 1 and not _pytorch.is_known(filters.size(1) > 1)
    return not is_depthwise or (result.dim() > 3 and _pytorch.is_known(result.stride(1) == 1))


def add_biases_apart(module: fx.GraphModule) -> None:
    """Where ATen would add a convolution's bias in a pass of its own, lets a kernel add it in passing."""
    convolutions = module.graph.find_nodes(op="call_function", target=aten.convolution.default)
    if not (biased := list(filter(_takes_a_pass_for_its_bias, convolutions))):
        return
    with _pytorch.tracing_like([biased[0].meta["val"]]) as retrace:
        for convolution in biased:
            bias: Any = convolution.args[2]
            convolution.update_arg(2, None)
            _add_after(convolution, bias, retrace)
    module.recompile()


def _add_after(convolution: fx.Node, bias: fx.Node, retrace: Retrace) -> None:
    graph, image = convolution.graph, convolution.meta["val"]
    sizes = [-1, *[1] * (image.dim() - 2)]
    with graph.inserting_before(convolution.next):
        columns = graph.call_function(aten.view.default, (bias, sizes))
        total = graph.call_function(aten.add.Tensor)
    retrace(columns, columns.target, (bias.meta["val"], sizes), {})
    convolution.replace_all_uses_with(total, propagate_meta=True)
    # The sum has taken over the traced storage.
    retrace(convolution, image.new_empty_strided, (image.shape, image.stride()), {})
    total.args = (convolution, columns)
