"""CUDA graphs, captured through PyTorch so that its allocator and its generators take part."""

# mypy: allow-untyped-calls, disable-error-code="attr-defined"

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo

DEVICE_TYPE = "cuda"

_capturing = threading.Lock()


def current_stream(device: torch.device) -> int | None:
    """None while the user is capturing a graph of their own."""
    return None if torch.cuda.is_current_stream_capturing() else torch._C._cuda_getCurrentRawStream(device.index)


@functools.cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(
    call: Callable[[list[Any]], Any], arguments: list[Any], device: torch.device
) -> tuple[Callable[[], None], Any]:
    """Records the call without running it. Returns what runs it, and the results that each such run fills in."""
    graph = torch.cuda.CUDAGraph()
    with _capturing, torch.cuda.device(device):
        stream = _capturing_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        # Each graph gets a cuBLAS workspace in its own pool, since a shared one would go with the first graph to go.
        torch._C._cuda_clearCublasWorkspaces()
        # That pool cannot draw on cached blocks, and none can be released during a capture.
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                results = call(arguments)
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        # Capturing resets the counters that replays draw random numbers by.
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay, results


def holders_of(storage: torch.UntypedStorage) -> int:
    """Its tensors, and the references to it. Python has only one object for each storage."""
    count: int = torch._C._storage_Use_Count(storage._cdata)
    return count + sys.getrefcount(storage)


def on_record_stream(listener: Callable[[torch.Tensor, torch.Stream], None]) -> object:
    """Has `listener` told of each call of `record_stream`, for as long as the result lives."""

    def record_stream(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
        if type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter):
            listener(tensor, stream)
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        torch.ops.aten.record_stream.default.redispatch(keys & below, tensor, stream)

    # Every call passes this key, at which the operator has no kernel to replace.
    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", torch._dynamo.disable(record_stream), "BackendSelect", with_keyset=True)
    return library


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
