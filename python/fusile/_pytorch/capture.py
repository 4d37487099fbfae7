"""CUDA graphs, captured through PyTorch so that its allocator and its generators take part."""

# mypy: allow-untyped-calls, disable-error-code="attr-defined"

import functools
from collections.abc import Callable
from typing import Any

import torch

DEVICE_TYPE = "cuda"


def current_stream(device: torch.device) -> int | None:
    """None while the user is capturing a graph of their own."""
    return None if torch.cuda.is_current_stream_capturing() else torch._C._cuda_getCurrentRawStream(device.index)


@functools.cache
def _capturing_stream(device: torch.device, _replaying_stream: int | None) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, which only graphs that run one after another can share."""
    return torch.cuda.Stream(device)


def capture(
    call: Callable[[list[Any]], Any], arguments: list[Any], device: torch.device
) -> tuple[Callable[[], None], Any]:
    """Records the call without running it. Returns what runs it, and the results that each such run fills in."""
    graph = torch.cuda.CUDAGraph()
    stream = _capturing_stream(device, current_stream(device))
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            results = call(arguments)
        finally:
            graph.capture_end()
    # Capturing resets the counters that replays draw random numbers by.
    torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay, results


def holders_of(storage: torch.UntypedStorage) -> int:
    count: int = torch._C._storage_Use_Count(storage._cdata)
    return count


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
