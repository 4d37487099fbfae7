"""The entry point that `torch.compile(backend="fusile")` finds."""

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fusile import _pytorch, _random
from fusile._attention import prefer_fused_attention
from fusile._decompositions import DECOMPOSITIONS
from fusile._fusile import Function
from fusile._graph_pass import run_graph_pass
from fusile._options import Options, parse_options
from fusile._tuning import Tuner
from fusile._tuning_file import Decision
from fusile._verify import Verifier
from fusile._walk import compile_graph

log = logging.getLogger("fusile")


class Backend:
    """A backend for Dynamo. `on_compiled` is told of each compiled graph, and of the seconds that it took.

    Tests force random plans and schedules with `schedule_seed`, and one kind of schedule with `schedule_kind` too.
    With `always_fuse`, tuning starts from a cost model that always fuses, or never does.
    """

    __name__ = "fusile"

    def __init__(
        self,
        on_compiled: Callable[[Function, float], None] | None = None,
        schedule_seed: int | None = None,
        schedule_kind: str = "",
        always_fuse: bool | None = None,
    ) -> None:
        self._on_compiled = on_compiled
        self._schedule_seed = schedule_seed
        self._schedule_kind = schedule_kind
        self._always_fuse = always_fuse

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[object],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
    ) -> Callable[..., Any]:
        parsed = parse_options(mode, options)
        compile_aten = functools.partial(self._compile, options=parsed)
        decompositions = DECOMPOSITIONS if parsed.eager_random else {**DECOMPOSITIONS, **_random.DECOMPOSITIONS}
        prefer_fused_attention(module)
        return _pytorch.compile_through_aten(module, example_inputs, compile_aten, decompositions)

    def _compile(self, module: fx.GraphModule, gradients: list[int], options: Options) -> _pytorch.Run:
        _random.draw_seeds_together(module)
        if options.graph_pass is not None:
            module = run_graph_pass(module, options.graph_pass)
        log.debug("compiling %s", module.graph)
        start = time.perf_counter()
        tuner = Tuner(options, self._always_fuse) if options.tunes else None
        verifier = Verifier(module) if options.verify else None
        try:
            function = compile_graph(
                module,
                self._schedule_seed,
                self._schedule_kind,
                tuner,
                options.matmul,
                verifier.watch if verifier else None,
            )
        except RuntimeError:
            log.error("failed to compile this graph:\n%s", module.print_readable(False, include_stride=True))
            raise
        seconds = time.perf_counter() - start
        log.info("compiled a graph of %d nodes in %.3f s", len(module.graph.nodes), seconds)
        run = self._adopt(module, function, seconds)
        if verifier:
            verifier.function, run = function, verifier
        run = _pytorch.taking_gradients(run, gradients)
        if not _pytorch.is_saving():
            return run
        recompile = functools.partial(
            recompile_saved, gradients=gradients, decided=tuner.decided if tuner else {}, matmul=options.matmul
        )
        return _pytorch.saveable(module, run, recompile)

    def _adopt(self, module: fx.GraphModule, function: Function, seconds: float) -> _pytorch.Run:
        """What is to run in the place of a function that has just been compiled."""
        if self._on_compiled:
            self._on_compiled(function, seconds)
        return function


def recompile_saved(
    module: fx.GraphModule, gradients: list[int], decided: dict[str, list[Decision]], matmul: str
) -> _pytorch.Run:
    """Users' saved functions name this function and its parameters."""
    tuner = Tuner(Options(tuning_seconds=0), decided=decided) if decided else None
    return _pytorch.taking_gradients(compile_graph(module, tuner=tuner, matmul=matmul), gradients)


backend = Backend()
