"""The table in which Dynamo's graphs look up their streams and events by number."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo import graph_bytecode_inputs as objects


@contextlib.contextmanager
def on_stream(number: int | None) -> Iterator[None]:
    """None is the caller's stream. A function that Dynamo compiles or runs within replaces the table, so it is kept."""
    table: Any = objects.index_to_external_object_weakref
    entries, alive = table.copy(), list(objects.keep_alive)
    stream: Any = contextlib.nullcontext() if number is None else objects.get_external_object_by_index(number)
    try:
        with stream:
            yield
    finally:
        if isinstance(table, dict):
            table.update(entries)
        else:
            table[: len(entries)] = entries
        objects.keep_alive[: len(alive)] = alive
