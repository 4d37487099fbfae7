import copy
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusile._backend import Backend
from fusile._diagnostics.report import Report
from fusile._diagnostics.source_lines import lines_of, nodes_at
from fusile._diagnostics.steps import Call, Kernel, Step
from fusile._fusile import Function
from fusile._options import parse_options
from fusile._pytorch import Run
from fusile._pytorch.patches import isolated_compilation
from fusile._pytorch.sizes import has_data_dependent_size

_MEASURED_CALLS = 5


@dataclass
class _Graph:
    """A compiled graph, which times its steps when it is first called."""

    function: Function
    nodes: list[fx.Node]
    compile_seconds: float
    timings: list[list[float]] = field(default_factory=list)
    _boxed_call: bool = True

    def __call__(self, arguments: list[Any]) -> object:
        if not self.timings:
            self._measure(arguments)
        return self.function(arguments)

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
    def __init__(self, measures: bool) -> None:
        super().__init__()
        self.graphs: list[_Graph] = []
        self.obstacles: list[str] = []
        self._measures = measures

    def _adopt(self, module: fx.GraphModule, function: Function, seconds: float) -> Run:
        self.graphs.append(_Graph(function, list(module.graph.nodes), seconds))
        return self.graphs[-1] if self._measures else function

    def _leave_uncaptured(self, obstacle: str) -> None:
        self.obstacles.append(obstacle)


def explain(fn: Callable[..., Any], *args: object, measure: bool = False, **compile_kwargs: Any) -> Report:
    """Compiles `fn`, calls it once with `args`, and reports on all the graphs that it was cut into.

    With `measure`, each graph also runs six times on copies of what it writes to, and each step is timed.
    `compile_kwargs` go to `torch.compile`. Each report comes from a fresh compilation, and leaves whatever else has
    been compiled as it was.
    """
    options = parse_options(compile_kwargs.get("mode"), compile_kwargs.get("options"))
    if measure and options.verify:
        raise ValueError("explain cannot measure while the option 'verify' is on.")
    backend = _Recorder(measure)
    with isolated_compilation(backend):
        torch.compile(fn, backend=backend, **compile_kwargs)(*args)

    devices = {fields["device"] for graph in backend.graphs for fields in graph.function.steps} if measure else set()
    copy_rates = {device: _copy_rate(device) for device in sorted(devices)}
    steps: list[Step] = []
    for graph in backend.graphs:
        _add_steps(steps, graph, copy_rates)
    refusals = list(dict.fromkeys(refusal for graph in backend.graphs for refusal in _refusals_of(graph)))
    seconds = sum(graph.compile_seconds for graph in backend.graphs)
    return Report(steps, refusals, seconds, copy_rates, list(dict.fromkeys(backend.obstacles)))


def _refusals_of(graph: _Graph) -> Iterator[str]:
    for refusal, origins in graph.function.refusals:
        places = " and ".join(line.place for line in lines_of(nodes_at(graph.nodes, origins)))
        yield f"{refusal} ({places})" if places else refusal


def _sizes_depend_on_data(nodes: list[fx.Node]) -> bool:
    values = (each.meta.get("val") for node in nodes for each in (node, *node.all_input_nodes))
    return any(isinstance(value, torch.Tensor) and has_data_dependent_size(value) for value in values)


def _add_steps(steps: list[Step], graph: _Graph, copy_rates: Mapping[str, float]) -> None:
    positions: dict[int, int] = {}
    for number, fields in enumerate(graph.function.steps):
        if "source" not in fields and not fields["reason"]:
            continue  # the program's own bookkeeping
        seconds = statistics.median(each[number] for each in graph.timings) if graph.timings else None
        nodes = nodes_at(graph.nodes, fields["origins"])
        common: dict[str, Any] = {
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
