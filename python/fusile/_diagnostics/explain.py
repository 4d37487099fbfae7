import copy
import inspect
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusile._backend import Backend
from fusile._diagnostics.report import GraphBreak, Report
from fusile._diagnostics.shapes import flops_of, shapes_of
from fusile._diagnostics.source_lines import Line, innermost, lines_of, nodes_at
from fusile._diagnostics.steps import Call, Kernel, Step
from fusile._fusile import Function
from fusile._options import parse_options
from fusile._pytorch import Run
from fusile._pytorch.frames import FrameLog
from fusile._pytorch.patches import isolated_compilation
from fusile._pytorch.sizes import has_data_dependent_size

_MEASURED_CALLS = 5
_COMPILE_KEYWORDS = [name for name in inspect.signature(torch.compile).parameters if name != "model"]
_MULTIPLYING = ("matmul", "gemv", "attention", "stencil")


@dataclass
class _Graph:
    """A compiled graph, which times its steps when it is first called."""

    function: Function
    nodes: list[fx.Node]
    compile_seconds: float
    bodies: dict[fx.Node, list["_Graph"]]
    timings: list[list[float]] = field(default_factory=list)
    _boxed_call: bool = True

    def __call__(self, arguments: list[Any]) -> object:
        if not self.timings:
            gpus = {step["device"] for step in self.all_steps()} - {"cpu"}
            with torch.random.fork_rng(gpus):
                self._measure(arguments)
        return self.function(arguments)

    def all_steps(self) -> list[dict[str, Any]]:
        inner = (step for bodies in self.bodies.values() for body in bodies for step in body.all_steps())
        return [*self.function.steps, *inner]

    def _measure(self, arguments: list[Any]) -> None:
        """The user's code is not called again, since its state may lie in any object."""
        inputs = [node for node in self.nodes if node.op == "placeholder"]
        written = {
            position: argument.detach()
            for position, (node, argument) in enumerate(zip(inputs, arguments, strict=False))
            if isinstance(argument, torch.Tensor)
            and any(user.op == "call_function" and user.is_impure() for user in node.users)
        }
        for _ in range(1 + _MEASURED_CALLS):
            # A deep copy keeps strides and alignment, so the same kernels run, and copies a shared storage once.
            copies = copy.deepcopy(written)
            given = [copies.get(position, argument) for position, argument in enumerate(arguments)]
            self.timings.append(self.function.call_observed(given, None)[1])
        del self.timings[0]  # it paid for fresh memory


class _Recorder(Backend):
    _shows_lines = True

    def __init__(self, measures: bool) -> None:
        super().__init__()
        self.graphs: list[_Graph] = []
        self.obstacles: list[str] = []
        self.traced = 0
        self.seconds_in_graphs = 0.0
        self._measures = measures
        self._bodies: dict[fx.Node, list[_Graph]] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
        run = super().__call__(*arguments, **keywords)
        self.traced += 1

        def timed(*inputs: object) -> object:
            start = _now()
            try:
                return run(*inputs)
            finally:
                self.seconds_in_graphs += _now() - start

        return timed

    def _adopt(self, module: fx.GraphModule, function: Function, seconds: float) -> Run:
        nodes = list(module.graph.nodes)
        graph = _Graph(
            function, nodes, seconds, {node: self._bodies.pop(node) for node in nodes if node in self._bodies}
        )
        caller = module.meta.get("caller")
        (self.graphs if caller is None else self._bodies.setdefault(caller, [])).append(graph)
        return graph if self._measures else function

    def _leave_uncaptured(self, obstacle: str) -> None:
        self.obstacles.append(obstacle)


def _now() -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


def explain(
    fn: Callable[..., Any],
    /,
    *args: object,
    measure: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Report:
    """Compiles `fn`, calls it once, and reports on its graph breaks and on all the graphs that it was cut into.

    The `keywords` that `torch.compile` takes go to that. The others go to `fn`, as all of `kwargs` do. With `measure`,
    each graph also runs six times on copies of what it writes to, and each step is timed. Each report comes from a
    fresh compilation, and leaves whatever else has been compiled as it was.
    """
    compile_kwargs = {name: keywords.pop(name) for name in _COMPILE_KEYWORDS if name in keywords}
    if (named := compile_kwargs.pop("backend", "fusile")) != "fusile":
        raise ValueError(f"explain reports on Fusile, not on the backend {named!r}.")
    options = parse_options(compile_kwargs.get("mode"), compile_kwargs.get("options"))
    if measure and options.verify:
        raise ValueError("explain cannot measure while the option 'verify' is on.")
    backend, frames = _Recorder(measure), FrameLog()
    with isolated_compilation(backend, frames):
        compiled = torch.compile(fn, backend=backend, **compile_kwargs)
        start = _now()
        compiled(*args, **keywords, **(kwargs or {}))
        outside = max(0, _now() - start - frames.compiling_seconds - backend.seconds_in_graphs)

    devices = {fields["device"] for graph in backend.graphs for fields in graph.all_steps()} if measure else set()
    copy_rates = {device: _copy_rate(device) for device in sorted(devices)}
    steps: list[Step] = []
    for graph in backend.graphs:
        _add_steps(steps, graph, copy_rates)
    refusals = list(dict.fromkeys(refusal for graph in backend.graphs for refusal in _refusals_of(graph)))
    seconds = sum(graph.compile_seconds for graph in backend.graphs)
    obstacles = list(dict.fromkeys(backend.obstacles))
    return Report(steps, refusals, seconds, copy_rates, obstacles, backend.traced, _breaks_in(frames), outside)


def _breaks_in(frames: FrameLog) -> list[GraphBreak]:
    """Dynamo meets a break once for each function that leads to it."""
    skips: dict[tuple[str, Line | None], bool] = {}
    for message, stack, is_skipped in frames.breaks:
        lines = innermost([Line(each.filename, each.lineno or 0, each.line or "") for each in stack])
        title, *rest = (line.strip() for line in message.strip().splitlines() or [""])
        details = [line.removeprefix("Explanation: ") for line in rest if line.startswith("Explanation: ")][:1]
        key = ": ".join([title, *details]).rstrip("."), lines[0] if lines else None
        skips[key] = skips.get(key, False) or is_skipped
    return [GraphBreak(*key, is_skipped) for key, is_skipped in skips.items()]


def _refusals_of(graph: _Graph) -> Iterator[str]:
    for refusal, origins in graph.function.refusals:
        places = " and ".join(line.place for line in lines_of(nodes_at(graph.nodes, origins)))
        yield f"{refusal} ({places})" if places else refusal
    for bodies in graph.bodies.values():
        for body in bodies:
            yield from _refusals_of(body)


def _sizes_depend_on_data(nodes: list[fx.Node]) -> bool:
    values = (each.meta.get("val") for node in nodes for each in (node, *node.all_input_nodes))
    return any(isinstance(value, torch.Tensor) and has_data_dependent_size(value) for value in values)


def _add_steps(steps: list[Step], graph: _Graph, copy_rates: Mapping[str, float], within: str = "") -> None:
    positions: dict[int, int] = {}
    reported = graph.function.steps
    # A product that is computed in parts is credited to each of their steps.
    multiplying = [fields for fields in reported if fields.get("schedule") in (None, *_MULTIPLYING)]
    shares = Counter(origin for fields in multiplying for origin in fields["origins"])
    for number, fields in enumerate(reported):
        if "source" not in fields and not fields["reason"]:
            continue  # the program's own bookkeeping
        seconds = statistics.median(each[number] for each in graph.timings) if graph.timings else None
        nodes = nodes_at(graph.nodes, fields["origins"])
        if "source" not in fields and nodes and nodes[0] in graph.bodies:
            for body in graph.bodies[nodes[0]]:
                _add_steps(steps, body, copy_rates, str(nodes[0].target))
            continue
        is_sharing = fields.get("schedule") in (None, *_MULTIPLYING)
        origins = [origin for origin in fields["origins"] if origin >= 0 and (is_sharing or origin not in shares)]
        common: dict[str, Any] = {
            "shapes": shapes_of(nodes_at(graph.nodes, origins) or nodes),
            "flops": sum(flops_of(graph.nodes[origin]) // (shares[origin] or 1) for origin in origins),
            "within": within,
            "lines": lines_of(nodes),
            "bytes": fields["bytes"],
            "follows": [positions[earlier] for earlier in fields["follows"] if earlier in positions],
            "seconds": seconds,
        }
        positions[number] = len(steps)
        if "source" in fields:
            is_guess = _sizes_depend_on_data(nodes)
            bandwidth = fields["bytes"] / seconds / copy_rates[fields["device"]] if seconds and not is_guess else None
            guess = "its bytes are a guess, since a size depends on data" * is_guess
            code = fields["source"], "; ".join(filter(None, [fields["remark"], guess])), fields["knobs"]
            steps.append(Kernel(fields["schedule"], fields["ops"], *code, bandwidth, **common))
        else:
            steps.append(Call(fields["ops"][0], fields["reason"], **common))


def _copy_rate(device: str) -> float:
    """Bytes read and written in a second, on more data than the caches hold."""
    source = torch.ones(2**24 if device == "cpu" else 2**26, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(1 if device == "cpu" else 20):
            torch.neg(source, out=target)
        target[0].item()
        seconds.append((time.perf_counter() - start) / (1 if device == "cpu" else 20))
    return 2 * source.nbytes / min(seconds)
