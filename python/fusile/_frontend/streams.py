"""Runs a function that uses streams of its own.

Dynamo only notes the stream on each node, and a program has one. So the graph is cut wherever the stream changes or is
waited for, and each stretch is compiled as a function of its own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from fusile._pytorch.streams import on_stream

_Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Stretch(torch.nn.Module):
    def __init__(self, run: Callable[..., Any], stream: int | None) -> None:
        super().__init__()
        self._run, self._stream = run, stream

    def forward(self, *arguments: Any) -> Any:
        with on_stream(self._stream):
            return self._run(*arguments)


def uses_streams(module: fx.GraphModule) -> bool:
    return any(_kind_of(node) != (None, False) for node in module.graph.nodes)


def compile_by_stream(module: fx.GraphModule, compile_stretch: _Compiler) -> Callable[..., Any]:
    # Dynamo never traces code that FX generates during a compilation, so this waits for the first call.
    whole = functools.cache(lambda: _in_stretches(module, compile_stretch))
    # As in the user's function, a tensor that another stream reads is not freed before the function has waited.
    return lambda *arguments: fx.Interpreter(whole(), garbage_collect_values=False).run(*arguments)


def _in_stretches(module: fx.GraphModule, compile_stretch: _Compiler) -> fx.GraphModule:
    working = (node for node in module.graph.nodes if node.op.startswith("call"))
    stretches = [(kind, list(nodes)) for kind, nodes in itertools.groupby(working, _kind_of)]
    numbers = {node: number for number, (_, nodes) in enumerate(stretches) for node in nodes}
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for number, ((stream, synchronises), _) in enumerate(stretches):
        part = getattr(whole, name := f"submod_{number}")
        stretch = fx.GraphModule(part, part.graph).forward  # the part itself makes its code lazily
        setattr(whole, name, _Stretch(stretch if synchronises else compile_stretch(stretch), stream))
    return whole


def _kind_of(node: fx.Node) -> tuple[int | None, bool]:
    """The number of the node's stream, unless that is the caller's, and whether the node handles streams or events."""
    values = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    is_operator = str(node.target).startswith("streams.")
    synchronises = is_operator or any(isinstance(value, torch.Stream | torch.Event) for value in values)
    return node.meta.get("custom", {}).get("stream"), synchronises and node.op != "output"
