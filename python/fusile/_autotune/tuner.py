"""Where a graph's decisions come from: the tuning file, or a search."""

import contextlib
import hashlib
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fusile._autotune.file import Decision, Dynamic, TuningFile, decisions_on
from fusile._options import Options
from fusile._pytorch.sizes import example_sizes
from fusile._pytorch.tensors import with_real_tensors

log = logging.getLogger("fusile")

Measurement = dict[str, Any]
Search = Callable[[float, Callable[[Measurement], None]], list[Decision]]


class Tuner:
    """For one graph. `decided` holds its decisions by hardware. `always_fuse` is as in Debug."""

    def __init__(
        self, options: Options, always_fuse: bool | None = None, decided: dict[str, list[Decision]] | None = None
    ) -> None:
        self.decided, self.always_fuse = dict(decided or {}), always_fuse
        self._seconds, self._log_path = options.search_seconds, options.tuning_log
        self._file = None if options.tuning_file is None else TuningFile(options.tuning_file)
        self._dynamic: Dynamic | None = None

    def sizes_for(self, graph: fx.Graph) -> dict[str, int]:
        """What a dynamic graph is to be planned and timed for: the sizes in its entry, whichever come first now."""
        if self._file is None or not (sizes := example_sizes(graph)):
            return {}
        inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
        layouts = [(x.dtype, x.device.type, x.shape, x.stride()) for x in inputs if isinstance(x, torch.Tensor)]
        calls = [(str(node.target), node.args, node.kwargs) for node in graph.nodes if node.op == "call_function"]
        text = re.sub(r" at 0x\w+|, index=\d+", "", repr((layouts, calls)))
        name = hashlib.sha256(text.encode()).hexdigest()[:16]
        self._dynamic = self._file.dynamic_graph(name) or {"graph": name, "sizes": sizes}
        return self._dynamic["sizes"]

    def decide(self, graph: str, hardware: str, search: Search, mostly_apply: Callable[..., bool]) -> list[Decision]:
        decisions = decisions_on(hardware, self.decided)
        if decisions is None and self._file is not None:
            decisions = decisions_on(hardware, self._file.decisions_for(graph))
            if decisions is None:
                decisions = next(filter(mostly_apply, self._file.older_decisions(hardware)), None)
        self.decided[hardware] = self._search_once(graph, hardware, search) if decisions is None else decisions
        return self.decided[hardware]

    def _search_once(self, graph: str, hardware: str, search: Search) -> list[Decision]:
        if self._file is None:
            return self._search(graph, hardware, search)
        # One process searches, on a quiet machine, while the others wait for its decisions.
        with self._file.locked():
            if hardware in (recorded := self._file.decisions_for(graph)):
                return recorded[hardware]
            for other in recorded:
                log.warning("%s: ignoring the entry for a %s, since this is a %s", self._file.path, other, hardware)
            if self._seconds == 0 and not recorded:
                log.warning("%s has no entry for graph %s, which is left untuned", self._file.path, graph)
            decisions = self._search(graph, hardware, search)
            if self._seconds > 0:
                self._file.add(graph, hardware, decisions, self._dynamic)
            return decisions

    def notice_unapplied(self, decisions: list[Decision]) -> None:
        source = "tuning" if self._file is None else self._file.path
        for each in decisions:
            log.warning("%s: %r is not a choice for %r here, and is ignored", source, each["choice"], each["subject"])

    def _search(self, graph: str, hardware: str, search: Search) -> list[Decision]:
        if self._seconds == 0:
            return []
        with contextlib.ExitStack() as stack, with_real_tensors():
            export = None if self._log_path is None else stack.enter_context(open(self._log_path, "ab", buffering=0))
            advance = stack.enter_context(_progress_bar(self._seconds))

            def on_measured(measurement: Measurement) -> None:
                advance()
                if measurement["failure"]:
                    log.warning("tuning dropped a candidate for %s: %s", measurement["subject"], measurement["failure"])
                if export:
                    export.write(json.dumps({"graph": graph, "hardware": hardware, **measurement}).encode() + b"\n")

            return search(self._seconds, on_measured)


@contextlib.contextmanager
def _progress_bar(seconds: float) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each measurement. Only a terminal sees the bar, which is wiped at the end."""
    width, start, count = 30, time.monotonic(), 0

    def advance() -> None:
        nonlocal count
        if sys.stderr.isatty():
            count, elapsed = count + 1, min(time.monotonic() - start, seconds)
            bar = f"[{'#' * round(width * elapsed / seconds):-<{width}}] {elapsed:.0f}/{seconds:g} s"
            print(f"\rfusile: tuning {bar}, {count} timed", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if count:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
