from collections.abc import Callable
from typing import Any

import torch

from fusile import _pytorch
from fusile._backend import Backend
from fusile._fusile import Function
from fusile._options import parse_options
from fusile._report import Kernel, Report


def explain(fn: Callable[..., Any], *args: object, **compile_kwargs: Any) -> Report:
    """Compiles `fn`, calls it once with `args`, and reports on all the graphs that it was cut into.

    `compile_kwargs` go to `torch.compile`. Each report comes from a fresh compilation, and leaves whatever else has
    been compiled as it was.
    """
    parse_options(compile_kwargs.get("mode"), compile_kwargs.get("options"))
    graphs: list[tuple[Function, float]] = []
    backend = Backend(lambda function, seconds: graphs.append((function, seconds)))
    with _pytorch.leaving_no_trace(backend):
        torch.compile(fn, backend=backend, **compile_kwargs)(*args)
    return Report(
        kernels=[Kernel(*kernel) for function, _ in graphs for kernel in function.kernels],
        fallbacks=[name for function, _ in graphs for name in function.library_calls],
        compile_seconds=sum(seconds for _, seconds in graphs),
    )
