"""Notices writes to a tensor, also those that its version counter misses: through `.data`, in inference mode, by batch
norm and by fused optimisers.

A lazy clone marks a storage as copy-on-write, and whatever asks for a pointer to write through clears the mark. With
the clone already gone, that copies nothing.
"""

import contextlib
import functools
import logging
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusile._pytorch.tensors import span_of, storage_of

log = logging.getLogger("fusile")

_is_marked = torch._C._is_cow_tensor


class _Storage:
    """Shared by all who watch one storage, since each sets the mark again when it finds it cleared."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # While this lives, `storage_of` gives the number to no other storage. It keeps no data alive.
        self.reservation = StorageWeakRef(tensor.untyped_storage())
        self.writes = 0


_storages = weakref.WeakValueDictionary[int, _Storage]()


class Watch:
    """It does not keep the tensor alive. Whatever reads the tensor first should do so between `Watch` and `start`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = _storages.setdefault(storage_of(tensor), _Storage(tensor))
        self._storage.writes += not _is_marked(tensor)
        self._writes = self._storage.writes
        self._stamp = _stamp_of(tensor)
        self._copy: torch.Tensor | None = None
        self._is_lent = False

    def start(self, tensor: torch.Tensor) -> None:
        self._is_lent = not _mark(tensor)
        self.excuse_reads(tensor)

    def excuse_reads(self, tensor: torch.Tensor) -> None:
        """To be called after work that only reads. Where the mark does not last, contents are compared instead."""
        if self._copy is None and not _is_marked(tensor):
            _warn_of_comparing()
            self._copy = _bits_of(tensor).clone()

    def has_seen_a_write(self, tensor: torch.Tensor) -> bool:
        if self._stamp != _stamp_of(tensor):
            return True
        if self._copy is None:
            return not _is_marked(tensor) or self._writes != self._storage.writes
        # A capture cannot wait for the answer, and its replays would not ask again.
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        if not torch.equal(_bits_of(tensor), self._copy):
            return True
        if self._is_lent:
            self._storage.writes += not _is_marked(tensor)
            if _mark(tensor):
                self._writes, self._copy, self._is_lent = self._storage.writes, None, False
        return False


def _mark(tensor: torch.Tensor) -> bool:
    """False if NumPy or another process could write without asking."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.is_shared():
        return False
    # A storage that NumPy has been lent stays fixed in size. Each array of it is a user besides `tensor` and `storage`.
    if storage.resizable() or torch._C._storage_Use_Count(storage._cdata) <= 2:
        with contextlib.suppress(RuntimeError):  # the memory is not PyTorch's own
            torch._lazy_clone(tensor.detach())
    return _is_marked(tensor)


def _stamp_of(tensor: torch.Tensor) -> object:
    """A replayed CUDA graph asks for no pointer, but a compiled one still counts a version."""
    return storage_of(tensor), tensor.storage_offset(), tensor.is_inference() or tensor._version


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, since NaN differs from itself, and as wide ones, which compare faster."""
    octets = span_of(tensor.detach()).view(torch.uint8)
    return octets.view(torch.int64) if len(octets) % 8 == 0 and octets.storage_offset() % 8 == 0 else octets


@functools.cache
def _warn_of_comparing() -> None:
    log.warning(
        "freeze compares a weight with a copy on each call, since its memory can be written unnoticed. "
        "If it is a mapped file's or NumPy's, copy.deepcopy(model) avoids that."
    )
