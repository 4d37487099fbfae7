"""Where a graph's decisions come from: the tuning file, or a search. The search itself is in src/tune."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from fusile._autotune.file import Decision, TuningFile
from fusile._options import Options
from fusile._pytorch import with_real_tensors

log = logging.getLogger("fusile")

Measurement = dict[str, Any]
Search = Callable[[float, Callable[[Measurement], None]], list[Decision]]


class Tuner:
    """For one graph. `decided` holds its decisions by hardware. Tests replace the cost model with `always_fuse`."""

    def __init__(
        self, options: Options, always_fuse: bool | None = None, decided: dict[str, list[Decision]] | None = None
    ) -> None:
        self.decided = dict(decided or {})
        self.always_fuse = always_fuse
        self._seconds = options.search_seconds
        self._log_path = options.tuning_log
        self._file = None if options.tuning_file is None else TuningFile(options.tuning_file)

    def decide(self, graph: str, hardware: str, search: Search) -> list[Decision]:
        if hardware not in self.decided:
            self.decided[hardware] = self._replay_or_search(graph, hardware, search)
        return self.decided[hardware]

    def _replay_or_search(self, graph: str, hardware: str, search: Search) -> list[Decision]:
        if self._file is None:
            return self._search(graph, hardware, search)
        if hardware in (recorded := self._file.decisions_for(graph)):
            return recorded[hardware]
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
                self._file.add({"graph": graph, "hardware": hardware, "decisions": decisions})
            return decisions

    def notice_unapplied(self, decisions: list[Decision]) -> None:
        source = "tuning" if self._file is None else self._file.path
        for decision in decisions:
            log.warning(
                "%s: %r is not a choice for %r here, and is ignored", source, decision["choice"], decision["subject"]
            )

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
        if not sys.stderr.isatty():
            return
        count += 1
        elapsed = min(time.monotonic() - start, seconds)
        bar = "#" * round(width * elapsed / seconds)
        sys.stderr.write(f"\rfusile: tuning [{bar:-<{width}}] {elapsed:.0f}/{seconds:g} s, {count} timed")
        sys.stderr.flush()

    try:
        yield advance
    finally:
        if count:
            sys.stderr.write("\r\033[K")
            sys.stderr.flush()
