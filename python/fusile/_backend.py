"""The entry point that `torch.compile(backend="fusile")` finds."""

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusile._autotune.file import Decision
from fusile._autotune.tuner import Tuner
from fusile._diagnostics.verify import Verifier
from fusile._frontend import eager_fallback
from fusile._frontend.attention import prefer_fused_attention
from fusile._frontend.backward import Backward
from fusile._frontend.decompositions import decompositions_for
from fusile._frontend.few_rows import compile_by_rows
from fusile._frontend.frozen_weights import Frozen
from fusile._frontend.graph_pass import run_graph_pass
from fusile._frontend.import_fx import compile_graph
from fusile._frontend.many_rows import compile_by_size
from fusile._frontend.narrow_positions import narrow_positions
from fusile._frontend.recompute_logits import recompute_logits
from fusile._frontend.recompute_scores import recompute_scores
from fusile._frontend.recompute_windows import recompute_windows
from fusile._frontend.regions import splice_regions
from fusile._frontend.streams import compile_by_stream, uses_streams
from fusile._fusile import Function, with_default_floating_point
from fusile._options import Debug, Options, parse_options
from fusile._pytorch import Run, UntraceableError, is_saving
from fusile._pytorch.cudnn import give_tangents_their_own_plans
from fusile._pytorch.forward_ad import guard_on_dual_level, refusing_duals
from fusile._pytorch.loss_dtypes import correct_loss_dtypes
from fusile._pytorch.patches import settings_for_tracing, tracing_exactly
from fusile._pytorch.saved_graph import SavedGraph, pickled
from fusile._pytorch.sizes import Bound
from fusile._pytorch.trace_cache import Key, keeps_traces
from fusile._pytorch.trace_key import UncacheableError, graph_key, installation_key
from fusile._pytorch.tracing import Role, Rules, compile_through_aten, weights_of
from fusile._pytorch.untraceable import refuse_if_traced_wrongly
from fusile._pytorch.unused_outputs import leaving_unused_gradients_out

log = logging.getLogger("fusile")


def _prepare_joint(options: Options, joint: fx.Graph) -> None:
    give_tangents_their_own_plans(joint)
    recompute_scores(joint, options.matmul)
    recompute_logits(joint)
    narrow_positions(joint)
    recompute_windows(joint, options.matmul)


def _installation_key(options: Options) -> str:
    return installation_key((options.eager_random, options.matmul))


class Backend:
    """A backend for Dynamo."""

    __name__ = "fusile"
    # Whether it reports the user's lines, which a cached trace has as they once were.
    _shows_lines = False

    def __init__(self, debug: Debug | None = None) -> None:
        self._debug = debug or Debug()

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[object],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        parsed = parse_options(mode, options)
        log.debug("tracing %s", name or "a graph")
        guard_on_dual_level()
        if uses_streams(module):
            settings: dict[str, Any] = {"backend": self, "mode": mode, "options": options}
            return compile_by_stream(module, lambda stretch: torch.compile(stretch, **settings))
        if obstacle := eager_fallback.obstacle_in(module):
            return eager_fallback.uncompiled(module, obstacle)
        compile_aten = functools.partial(self._compile, options=parsed)
        check = functools.partial(refuse_if_traced_wrongly, has_graph_pass=parsed.graph_pass is not None)
        rules = Rules(decompositions_for(module, parsed), functools.partial(_prepare_joint, parsed), check)
        prefer_fused_attention(module, parsed.eager_random)
        correct_loss_dtypes(module)
        key = self._key_of(module, example_inputs, rules, parsed)
        try:
            with settings_for_tracing(parsed.eager_random):
                # Tracing converts literals, which must not be flushed to zero for calls that come later.
                traced = with_default_floating_point(
                    lambda: compile_through_aten(module, example_inputs, compile_aten, rules, key)
                )
        except UntraceableError as error:
            return eager_fallback.uncompiled(module, str(error).splitlines()[0])
        return eager_fallback.unless_inputs_overlap(traced, module)

    def _key_of(self, module: fx.GraphModule, examples: Sequence[object], rules: Rules, options: Options) -> Key | None:
        if self._shows_lines or options.verify or options.graph_pass or is_saving() or not keeps_traces():
            return None
        try:
            graph = graph_key(module, examples, rules.decompositions, weights_of(module, examples))
            return Key(_installation_key(options), graph)
        except UncacheableError as error:
            log.info("a trace is not cached, since %s", error)
            return None

    def compiler_for_precompiled(
        self, installation: str, mode: Any = None, options: Any = None, name: object = None
    ) -> Callable[[fx.GraphModule, Role], Run] | None:
        """Nothing if the graphs would be traced otherwise now."""
        parsed = parse_options(mode, options)
        is_alike = parsed.graph_pass is None and installation == _installation_key(parsed)
        return functools.partial(self._compile, options=parsed) if is_alike else None

    def _compile(self, module: fx.GraphModule, role: Role, options: Options) -> Run:
        tuner = self._tuner_for(options)
        with tracing_exactly(False):
            splice_regions(module)
            if options.graph_pass is not None:
                module = run_graph_pass(module, options.graph_pass)
            run = self.build(module, role, options, tuner)
        if not is_saving():
            return run
        kept = {name: getattr(options, name) for name in ("matmul", "freeze", "cuda_graphs")}
        recompile = functools.partial(recompile_saved, role=role, options=kept, decided=tuner.decided if tuner else {})
        return SavedGraph(pickled(module), run if role.gradients else refusing_duals(run), recompile)

    def _tuner_for(self, options: Options) -> Tuner | None:
        return Tuner(options, self._debug.always_fuse) if options.tunes else None

    def _compile_body(self, options: Options, call: fx.Node, body: fx.GraphModule) -> Run:
        """Of a branch or a loop. Its operands are not known to be weights, and change their addresses."""
        options = replace(options, freeze=False, cuda_graphs=False)
        splice_regions(body)
        if options.graph_pass is not None:
            body = run_graph_pass(body, options.graph_pass)
        body.meta["caller"] = call
        return self._compile_within(body, Role(weights=()), options, self._tuner_for(options), {})

    def build(self, module: fx.GraphModule, role: Role, options: Options, tuner: Tuner | None) -> Run:
        """What runs an ATen graph that no pass will change any more."""

        def compile_whole(whole: fx.GraphModule) -> Run:
            within = functools.partial(self._compile_within, whole, role, options, tuner)
            # A tuner holds the decisions for one program.
            if tuner is not None:
                return within({})
            by_size = functools.partial(compile_by_size, whole.graph, within)
            if options.matmul == "aten":
                return by_size()
            return compile_by_rows(whole.graph, lambda bounds: within(bounds) if bounds else by_size())

        if role.gradients:
            backward = Backward(module, role.gradients, compile_whole)
            # Otherwise the first call shows which of the gradients are needed, if any are.
            if is_saving():
                backward.version(missing=())
            return backward
        if role.weights is None:
            if options.freeze:
                log.warning("freeze has no effect where gradients are needed; call the model under torch.no_grad()")
            return leaving_unused_gradients_out(compile_whole(module))
        return compile_whole(module)

    def _compile_within(
        self, module: fx.GraphModule, role: Role, options: Options, tuner: Tuner | None, bounds: Mapping[object, Bound]
    ) -> Run:
        log.debug("compiling %s", module.graph)
        start = time.perf_counter()
        verifier = Verifier(module) if options.verify else None
        watch, compile_body = verifier.watch if verifier else None, functools.partial(self._compile_body, options)
        try:
            function = compile_graph(module, role, options, self._debug, tuner, watch, bounds, compile_body)
        except RuntimeError:
            log.error("failed to compile this graph:\n%s", module.print_readable(False, include_stride=True))
            raise
        seconds = time.perf_counter() - start
        log.info("compiled a graph of %d nodes in %.3f s", len(module.graph.nodes), seconds)

        run = self._adopt(module, function, seconds)
        if verifier:
            verifier.function, run = function, verifier
        if options.cuda_graphs and (obstacle := function.replay_calls(bool(role.gradients))):
            self._leave_uncaptured(obstacle)
        return Frozen(function, run) if options.freeze and role.weights is not None else run

    def _adopt(self, module: fx.GraphModule, function: Function, seconds: float) -> Run:
        """What is to run in the place of a function that has just been compiled, in so many seconds."""
        return function

    def _leave_uncaptured(self, obstacle: str) -> None:
        log.info("no CUDA graph where %s", obstacle)


def recompile_saved(
    module: fx.GraphModule, role: Role, options: dict[str, Any], decided: dict[str, list[Decision]]
) -> Run:
    """Users' saved functions name this function and its parameters."""
    tuner = Tuner(Options(tuning_seconds=0), decided=decided) if decided else None
    run = backend.build(module, role, Options(**options), tuner)
    return run if role.gradients else refusing_duals(run)


backend = Backend()
