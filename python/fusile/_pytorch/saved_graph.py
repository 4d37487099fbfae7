"""An ATen graph with its traced values, as bytes and as what AOTAutograd takes for compiled code.

Users' saved functions name the class `SavedGraph`, its attributes, and the functions that `_Pickler` refers to.
"""

import io
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.schema import HopSchema
from torch._inductor.output_code import OutputCode
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from fusile._pytorch import Run
from fusile._pytorch.higher_order import graph_modules
from fusile._pytorch.retracing import module_of
from fusile._pytorch.sizes import is_static
from fusile._pytorch.tensors import storage_of, with_real_tensors

_KEPT = ("val", "unbacked_bindings", "fusile_promises", "stack_trace", "seq_nr", "is_gradient_acc", "desc")


class _Earlier:
    """Stands for a node among another's arguments."""

    def __init__(self, position: int) -> None:
        self.position = position


class _Storage(NamedTuple):
    size: int

    def __reduce__(self) -> Any:
        return _meta_storage, (self.size,)


def _meta_storage(size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="meta")


def _fake_tensor(state: Any, dtype: torch.dtype, device: torch.device, *layout: Any) -> FakeTensor:
    return FakeTensor(state.fake_mode, torch.empty(0, dtype=dtype, device="meta").set_(*layout), device)


def _schema_of_body(text: str, tree_spec: Any) -> HopSchema:
    plain = torch._C.parse_schema(text)
    return HopSchema(plain.name, plain.overload_name, plain.arguments, plain.returns, False, False, tree_spec)


def _graph_module(attributes: dict[str, object], rows: list[Any]) -> fx.GraphModule:
    graph, nodes = fx.Graph(), list[fx.Node]()

    def resolved(argument: Any) -> Any:
        return nodes[argument.position] if type(argument) is _Earlier else argument

    for op, target, name, arguments, meta in rows:
        args, kwargs = fx.node.map_aggregate(arguments, resolved)
        nodes.append(graph.create_node(op, target, args, kwargs, name))
        nodes[-1].meta = meta
    return module_of(attributes, graph)


class _Pickler(GraphPickler):
    """PyTorch's own takes about as long over a static graph as tracing it does."""

    def __init__(self, file: io.BytesIO, module: fx.GraphModule) -> None:
        super().__init__(file, Options(ops_filter=None))
        values = [node.meta.get("val") for each in graph_modules(module) for node in each.graph.nodes]
        tensors = (value for value in pytree.tree_leaves(values) if isinstance(value, FakeTensor))
        self._is_static = all(is_static(each) and not each.is_conj() for each in tensors)
        self._storages: dict[int, _Storage] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FakeTensor) and self._is_static:
            storage = self._storages.setdefault(storage_of(obj), _Storage(obj.untyped_storage().nbytes()))
            layout = storage, obj.storage_offset(), tuple(obj.shape), obj.stride()
            return _fake_tensor, (self._unpickle_state, obj.dtype, obj.fake_device, *layout)
        if isinstance(obj, HopSchema):  # its base class would drop what Python has added
            return _schema_of_body, (str(obj), obj.tree_spec)
        if not isinstance(obj, fx.GraphModule):
            return super().reducer_override(obj)
        earlier: dict[fx.Node, Any] = {node: _Earlier(position) for position, node in enumerate(obj.graph.nodes)}
        rows = []
        for node in earlier:
            arguments = fx.map_arg((node.args, node.kwargs), earlier.__getitem__)
            meta = {key: node.meta[key] for key in _KEPT if key in node.meta}
            rows.append((node.op, node.target, node.name, arguments, meta))
        names = [node.target for node in obj.graph.find_nodes(op="get_attr")]
        return _graph_module, ({name: operator.attrgetter(name)(obj) for name in names}, rows)


def pickled(module: fx.GraphModule) -> bytes:
    with with_real_tensors(), io.BytesIO() as file:  # a constant on a GPU is copied to the host
        _Pickler(file, module).dump(module)
        return file.getvalue()


class SavedGraph(OutputCode):
    """It is saved as its pickled graph, which `recompile` is given on loading."""

    def __init__(self, graph: bytes, run: Run, recompile: Callable[[fx.GraphModule], Run]) -> None:
        super().__init__()
        self._graph, self._recompile = graph, recompile
        self._boxed_call = True  # wrappers copy it only from the instance
        self._time_taken_ns = 0  # a hit adds it up
        self._run: Run | None = run

    # That takes no frame of Python's.
    __call__: Any = property(operator.attrgetter("_run"))

    def __getstate__(self) -> dict[str, object]:
        return {"_graph": self._graph, "_recompile": self._recompile, "_boxed_call": True, "_run": None}

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: object, **__: object) -> None:
        with with_real_tensors():
            module = GraphPickler.loads(self._graph, FakeTensorMode(shape_env=ShapeEnv()))
        assert isinstance(module, fx.GraphModule)
        for each in graph_modules(module):
            each.recompile()
        self._run = self._recompile(module)
