"""Imported only to save or load, since it brings in much of Inductor."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._inductor.output_code import OutputCode
from torch._subclasses import FakeTensorMode
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fusile._pytorch import Run
from fusile._pytorch.tensors import with_real_tensors


def _graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


class SavedGraph(OutputCode):
    """What AOTAutograd takes for compiled code. It is pickled as its ATen graph, which `recompile` is given on loading.

    Users' files name this class and its attributes.
    """

    def __init__(self, module: fx.GraphModule, run: Run, recompile: Callable[[fx.GraphModule], Run]) -> None:
        super().__init__()
        kept = ("val", "unbacked_bindings", "fusile_promises", "stack_trace", "seq_nr", "is_gradient_acc")
        for each in _graph_modules(module):
            for node in each.graph.nodes:
                node.meta = {key: node.meta[key] for key in kept if key in node.meta}
        with with_real_tensors():  # a constant on a GPU is copied to the host
            self._graph = GraphPickler.dumps(module, Options(ops_filter=None))
        self._recompile = recompile
        self._boxed_call = True  # wrappers copy it only from the instance
        self._run: Run | None = run

    def __call__(self, arguments: Any) -> object:
        assert self._run is not None
        return self._run(arguments)

    def __getstate__(self) -> dict[str, object]:
        return {"_graph": self._graph, "_recompile": self._recompile, "_boxed_call": True, "_run": None}

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: object, **__: object) -> None:
        module = GraphPickler.loads(self._graph, FakeTensorMode(shape_env=ShapeEnv()))
        assert isinstance(module, fx.GraphModule)
        for each in _graph_modules(module):
            each.recompile()
        self._run = self._recompile(module)
