import copy
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusile import _pytorch
from fusile._backend import Backend
from fusile._fusile import Function
from fusile._lines import lines_of
from fusile._options import parse_options
from fusile._report import Report
from fusile._steps import Call, Kernel, Step

_MEASURED_CALLS = 5


@dataclass
class _Graph:
    """A compiled graph, which times the steps of each call."""

    function: Function
    nodes: list[fx.Node]
    compile_seconds: float
    timings: list[list[float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._boxed_call = True

    def __call__(self, arguments: list[Any]) -> object:
        results, seconds = self.function.call_observed(arguments, None)
        self.timings.append(seconds)
        return results


class _Recorder(Backend):
    def __init__(self, measures: bool) -> None:
        super().__init__()
        self.graphs: list[_Graph] = []
        self.obstacles: list[str] = []
        self._measures = measures

    def _adopt(self, module: fx.GraphModule, function: Function, seconds: float) -> _pytorch.Run:
        self.graphs.append(_Graph(function, list(module.graph.nodes), seconds))
        return self.graphs[-1] if self._measures else function

    def _leave_uncaptured(self, obstacle: str) -> None:
        self.obstacles.append(obstacle)


def explain(fn: Callable[..., Any], *args: object, measure: bool = False, **compile_kwargs: Any) -> Report:
    """Compiles `fn`, calls it once with `args`, and reports on all the graphs that it was cut into.

    With `measure`, it is called five more times, on copies of the tensors among `args`, and each step is timed.
    `compile_kwargs` go to `torch.compile`. Each report comes from a fresh compilation, and leaves whatever else has
    been compiled as it was.
    """
    options = parse_options(compile_kwargs.get("mode"), compile_kwargs.get("options"))
    if measure and options.verify:
        raise ValueError("explain cannot measure while the option 'verify' is on.")
    backend = _Recorder(measure)
    with _pytorch.leaving_no_trace(backend):
        compiled = torch.compile(fn, backend=backend, **compile_kwargs)
        copies = _copies_of(args) if measure else args
        compiled(*args)
        for _ in range(_MEASURED_CALLS if measure else 0):
            compiled(*copies)

    devices = {fields["device"] for graph in backend.graphs for fields in graph.function.steps} if measure else set()
    copy_rates = {device: _copy_rate(device) for device in sorted(devices)}
    steps: list[Step] = []
    for graph in backend.graphs:
        _add_steps(steps, graph, copy_rates)
    refusals = list(dict.fromkeys(refusal for graph in backend.graphs for refusal in graph.function.refusals))
    seconds = sum(graph.compile_seconds for graph in backend.graphs)
    return Report(steps, refusals, seconds, copy_rates, list(dict.fromkeys(backend.obstacles)))


def _copies_of(args: tuple[object, ...]) -> Any:
    """Leaves keep their strides and which of them share memory, so that nothing is compiled again."""
    memo: dict[int, object] = {}
    return _pytorch.map_tensors(lambda x: copy.deepcopy(x, memo) if x.is_leaf else x.clone(), args)


def _add_steps(steps: list[Step], graph: _Graph, copy_rates: Mapping[str, float]) -> None:
    positions: dict[int, int] = {}
    for number, fields in enumerate(graph.function.steps):
        if "source" not in fields and not fields["reason"]:
            continue  # the program's own bookkeeping
        # The first call pays for fresh memory.
        seconds = (
            statistics.median(each[number] for each in graph.timings[1:] or graph.timings) if graph.timings else None
        )
        common: dict[str, Any] = {
            "lines": lines_of(graph.nodes[origin] for origin in fields["origins"] if origin >= 0),
            "bytes": fields["bytes"],
            "follows": [positions[earlier] for earlier in fields["follows"] if earlier in positions],
            "seconds": seconds,
        }
        positions[number] = len(steps)
        if "source" in fields:
            bandwidth = fields["bytes"] / seconds / copy_rates[fields["device"]] if seconds else None
            steps.append(
                Kernel(
                    fields["schedule"],
                    fields["ops"],
                    fields["source"],
                    fields["remark"],
                    fields["knobs"],
                    bandwidth,
                    **common,
                )
            )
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
