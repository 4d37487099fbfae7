"""The option `freeze`: keeps what the compiler has hoisted out of a graph, for each set of weights.

Dynamo lets all instances of a module share one graph, so the results cannot be built into it.
"""

import weakref
from typing import Any, NamedTuple

from fusile._fusile import Function
from fusile._pytorch import Run
from fusile._pytorch.watching import Watch


class _Kept(NamedTuple):
    """For one set of weights, until one of them is written to or freed."""

    results: list[object]
    watches: list[Watch]
    references: list[object]


class Frozen:
    """Calls `run`, which stands for `function`, with the hoisted results after the arguments."""

    def __init__(self, function: Function, run: Run) -> None:
        self._boxed_call = True
        self._hoist, self._run = function.hoist, run
        self._positions = list(function.weights)
        self._still_read = [index for index, is_read in enumerate(function.weights.values()) if is_read]
        self._kept: dict[tuple[int, ...], _Kept] = {}

    def __call__(self, arguments: list[Any]) -> object:
        weights = [arguments[position] for position in self._positions]
        key = tuple(map(id, weights))
        kept = self._kept.get(key)
        if kept is None or any(map(Watch.has_seen_a_write, kept.watches, weights)):
            watches, results = list(map(Watch, weights)), self._hoist(arguments)
            for watch, weight in zip(watches, weights, strict=True):
                watch.start(weight)
            # `swap_tensors` refuses a tensor that has a weak reference.
            storages = [each.untyped_storage() for each in weights]
            references: list[object] = [weakref.ref(each, lambda _: self._kept.pop(key, None)) for each in storages]
            kept = self._kept[key] = _Kept(results, watches, references)
        arguments += kept.results
        outputs = self._run(arguments)
        for index in self._still_read:
            kept.watches[index].excuse_reads(weights[index])
        return outputs
