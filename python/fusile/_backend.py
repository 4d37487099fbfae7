"""The entry point that `torch.compile(backend="fusile")` finds."""

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fusile import _pytorch
from fusile._attention import prefer_fused_attention
from fusile._decompositions import DECOMPOSITIONS
from fusile._fusile import Function
from fusile._graph_pass import run_graph_pass
from fusile._options import Options, parse_options
from fusile._walk import compile_graph

log = logging.getLogger("fusile")


class Backend:
    """A backend for Dynamo. `on_compiled` is told of each compiled graph, and of the seconds that it took.

    Tests force random plans and schedules with `schedule_seed`, and one kind of schedule with `schedule_kind` too.
    """

    __name__ = "fusile"

    def __init__(
        self,
        on_compiled: Callable[[Function, float], None] | None = None,
        schedule_seed: int | None = None,
        schedule_kind: str = "",
    ) -> None:
        self._on_compiled = on_compiled
        self._schedule_seed = schedule_seed
        self._schedule_kind = schedule_kind

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[object],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
    ) -> Callable[..., Any]:
        compile_aten = functools.partial(self._compile, options=parse_options(mode, options))
        prefer_fused_attention(module)
        return _pytorch.compile_through_aten(module, example_inputs, compile_aten, DECOMPOSITIONS)

    def _compile(self, module: fx.GraphModule, options: Options) -> Function:
        if options.graph_pass is not None:
            module = run_graph_pass(module, options.graph_pass)
        log.debug("compiling %s", module.graph)
        start = time.perf_counter()
        try:
            function = compile_graph(module, self._schedule_seed, self._schedule_kind)
        except RuntimeError:
            log.error("failed to compile this graph:\n%s", module.print_readable(False, include_stride=True))
            raise
        seconds = time.perf_counter() - start
        log.info("compiled a graph of %d nodes in %.3f s", len(module.graph.nodes), seconds)
        if self._on_compiled:
            self._on_compiled(function, seconds)
        return function


backend = Backend()
