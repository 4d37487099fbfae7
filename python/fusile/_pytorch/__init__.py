"""The uses of PyTorch's private Python APIs."""

from collections.abc import Callable
from typing import Any

import torch._inductor.config
from torch._functorch import config

# A compiled graph. AOTAutograd passes it a list, which it may empty, if it has the attribute `_boxed_call`.
Run = Callable[[list[Any]], object]


def is_saving() -> bool:
    """Whether `aot_compile` is tracing, so that another process need not."""
    return bool(config.force_autograd_cache and config.bundled_autograd_cache)


def inductor_options() -> set[str]:
    """`list_options` leaves out the aliases."""
    return set(torch._inductor.config._config)


class UntraceableError(Exception):
    """Only eager can say what the graph does, or that it is an error."""
