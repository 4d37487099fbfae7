"""CUDA graphs, captured through PyTorch so that its allocator and its generators take part."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fusile._pytorch.patches import listen_to_record_stream
from fusile._pytorch.tensors import storage_of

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


class Lease:
    """The memory of a recording's results, which callers hold from one replay until they drop them."""

    def __init__(self, results: list[torch.Tensor]) -> None:
        self._storages = {storage_of(each): each.untyped_storage() for each in results}
        self._at_rest = self._state()
        # The other streams that may still be reading a result.
        self.readers: set[torch.Stream] = set()
        _leases.update(dict.fromkeys(self._storages, self))
        if results:
            listen_to_record_stream(_note_reader)

    def renew(self) -> bool:
        """Whether all results are gone, and none was resized. If so, the current stream waits for their readers."""
        pairs = zip(self._state(), self._at_rest, strict=True)
        is_free = all(address == recorded and holders <= own for (address, holders), (recorded, own) in pairs)
        while is_free and self.readers:
            reader = self.readers.pop()
            torch.accelerator.current_stream(reader.device).wait_stream(reader)
        return is_free

    def _state(self) -> list[tuple[int, int]]:
        """A storage is held by its tensors, and by references to its one Python object."""
        storages = self._storages.values()
        return [
            (each.data_ptr(), torch._C._storage_Use_Count(each._cdata) + sys.getrefcount(each)) for each in storages
        ]


_leases = weakref.WeakValueDictionary[int, Lease]()


def is_lent(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and storage_of(tensor) in _leases


def _note_reader(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """PyTorch's allocator heeds `record_stream` when memory is freed, which that of a lent result never is."""
    if is_lent(tensor):
        _leases[storage_of(tensor)].readers.add(stream)
