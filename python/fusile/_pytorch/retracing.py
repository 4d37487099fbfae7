"""Tracing again, after a graph has been changed."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.utils import _pytree as pytree

from fusile._pytorch.sizes import is_known


def map_arguments(node: fx.Node, convert: Callable[[object, fx.Node], object]) -> Any:
    """The node's args and kwargs, with each node among them converted, given a key for its position."""
    both = node.args, node.kwargs
    return pytree.tree_map_with_path(lambda path, x: convert(path, x) if isinstance(x, fx.Node) else x, both)


def differ_only_in_layout(value: object, tensor: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    alike = (value.dtype, value.device, value.dim()) == (tensor.dtype, tensor.device, tensor.dim())
    return alike and all(is_known(left == right) for left, right in zip(value.shape, tensor.shape, strict=True))


def lie_alike(value: object, tensor: torch.Tensor) -> bool:
    """Whether both have the same sizes, and address their elements alike."""
    if not isinstance(value, torch.Tensor) or not differ_only_in_layout(value, tensor):
        return False
    dims = zip(tensor.shape, tensor.stride(), value.stride(), strict=True)
    return all(is_known(size == 1) or is_known(left == right) for size, left, right in dims)


def values_of(nodes: Iterable[object]) -> list[Any]:
    return [node.meta.get("val") if isinstance(node, fx.Node) else node for node in nodes]


def module_of(root: torch.nn.Module | dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    """Its Python code is only generated if it is called."""
    return _LazyGraphModule(root, graph)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """With the same traced values and attributes."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {})).meta = dict(module.graph.output_node().meta)
    return module_of(module, graph)


def insert_call(before: fx.Node, op: Any, *arguments: object, **keywords: Any) -> fx.Node:
    """A new node with its traced value. It is credited to the same operator as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, arguments, keywords)  # type: ignore[arg-type]
    own = ("val", "tensor_meta", "unbacked_bindings")
    node.meta = {key: value for key, value in before.meta.items() if key not in own}
    with tracing_like([each.meta["val"] for each in node.all_input_nodes]) as retrace:
        retrace(node, op, *map_arguments(node, lambda _, each: each.meta["val"]))
    return node


@contextlib.contextmanager
def tracing_like(values: Sequence[object]) -> Iterator[Callable[..., None]]:
    """Yields a function that sets a node's traced value by making a call on traced values. It adds no guard."""
    mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None) or FakeTensorMode()

    def retrace(node: fx.Node, function: Any, arguments: Any, keywords: Any) -> None:
        if node.meta.get("unbacked_bindings"):
            return  # tracing again would give its data-dependent sizes new names
        node.meta["val"] = value = function(*arguments, **keywords)
        if isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor):
            node.meta["val"] = mode.from_tensor(value, static_shapes=True)
        if bindings := compute_unbacked_bindings(mode.shape_env, value):
            node.meta["unbacked_bindings"] = bindings

    without_guards = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, without_guards, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield retrace
