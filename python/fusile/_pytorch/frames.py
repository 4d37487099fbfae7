"""What Dynamo does with the frames of a call: where it breaks their graphs, and how long it takes."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from traceback import FrameSummary
from typing import Any

from torch._dynamo import convert_frame, exc, output_graph, symbolic_convert


class FrameLog:
    def __init__(self) -> None:
        # Each reason, with the user's stack, and whether the whole frame was left to eager.
        self.breaks: list[tuple[str, Sequence[FrameSummary], bool]] = []
        self.compiling_seconds = 0.0
        self._depth = 0
        self._callback: object = None

    def outermost(self, callback: Any) -> Any:
        """In place of the callback of a function that has been compiled by itself. Tracing has some of its own."""
        if not callback or self._depth:
            return callback
        self._callback = self._callback or callback
        return self._callback

    @contextlib.contextmanager
    def _converting(self, *_: object) -> Iterator[None]:
        start, self._depth = time.perf_counter(), self._depth + 1
        try:
            yield
        finally:
            self._depth -= 1
            self.compiling_seconds += 0 if self._depth else time.perf_counter() - start

    @contextlib.contextmanager
    def _tracing(self, translator: Any) -> Iterator[None]:
        try:
            yield
        except exc.Unsupported as error:
            if self._depth == 1 and isinstance(translator, symbolic_convert.InstructionTranslator):
                self.breaks.append((error.msg, error.real_stack or [translator.frame_summary()], True))
            raise

    @contextlib.contextmanager
    def _ending_graph(
        self, _output: object, _translator: object, reason: Any, *_: object, **__: object
    ) -> Iterator[None]:
        if reason.graph_break and self._depth == 1:
            self.breaks.append((reason.reason, reason.user_stack, False))
        yield

    # Each is entered around a method of Dynamo's, with that one's arguments.
    HOOKS = (
        (convert_frame.CatchErrorsWrapper, "__call__", _converting),
        (symbolic_convert.InstructionTranslatorBase, "run", _tracing),
        (output_graph.OutputGraph, "compile_subgraph", _ending_graph),
    )
