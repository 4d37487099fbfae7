"""One CUDA graph of a call, with the memory that it reads its inputs from and leaves its results in."""

import collections
import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from fusile import _pytorch

# A caller who keeps a loss or a token should not tie up a whole recording, so the first few small results are copied.
_MOST_COPIED_RESULTS = 4
_SMALL_RESULT_BYTES = 1 << 18

# By `storage_of`, for each storage that a recording lends to its callers.
output_owners: "weakref.WeakValueDictionary[int, Recording]" = weakref.WeakValueDictionary()


@functools.cache
def _listen_for_readers() -> object:
    """PyTorch's allocator heeds `record_stream` when memory is freed, which that of a lent result never is."""

    def note(tensor: torch.Tensor, stream: torch.Stream) -> None:
        if tensor.layout == torch.strided and (lender := output_owners.get(_pytorch.storage_of(tensor))):
            lender.readers.add(stream)

    return _pytorch.capture.on_record_stream(note)


class Recording:
    """Reads the inputs at `copied` from buffers of its own, and the others at the addresses that they have now."""

    def __init__(self, run: _pytorch.Run, arguments: list[Any], copied: Collection[int], device: torch.device) -> None:
        self._device = device
        self._buffers = {position: torch.empty_like(_pytorch.span_of(arguments[position])) for position in copied}
        inputs = list(arguments)
        for position, buffer in self._buffers.items():
            inputs[position] = buffer.as_strided(inputs[position].shape, inputs[position].stride())
        self._replay, results = _pytorch.capture.capture(run, list(inputs), device)

        by_storage = {
            _pytorch.storage_of(each): position
            for position, each in enumerate(inputs)
            if isinstance(each, torch.Tensor)
        }
        sharers = collections.Counter(_pytorch.storage_of(each) for each in results if isinstance(each, torch.Tensor))
        self._makers: list[Callable[[list[Any]], object]] = []
        self._lent: dict[int, torch.UntypedStorage] = {}
        copies = 0
        for result in results:
            if not isinstance(result, torch.Tensor):
                self._makers.append(_constant(result))
            elif (storage := _pytorch.storage_of(result)) in by_storage:
                self._makers.append(_view_of_input(result, by_storage[storage], inputs[by_storage[storage]]))
            elif copies < _MOST_COPIED_RESULTS and sharers[storage] == 1 and _is_cheap_to_copy(result):
                copies += 1
                self._makers.append(_copy_of(result))
            else:
                self._lent[storage] = result.untyped_storage()
                self._makers.append(_alias_of(result))
        self._at_rest = self._state_of_lent()
        output_owners.update((storage, self) for storage in self._lent)
        # The other streams that may still be reading a result of the last replay.
        self.readers: set[torch.Stream] = set()
        if self._lent:
            _listen_for_readers()

    def _state_of_lent(self) -> list[tuple[int, int]]:
        return [(each.data_ptr(), _pytorch.capture.holders_of(each)) for each in self._lent.values()]

    def is_free(self) -> bool:
        """Whether all results of the last replay are gone, and none was resized."""
        pairs = zip(self._state_of_lent(), self._at_rest, strict=True)
        return all(address == recorded and holders <= own for (address, holders), (recorded, own) in pairs)

    def replay(self, arguments: list[Any]) -> tuple[object, ...]:
        while self.readers:
            torch.accelerator.current_stream(self._device).wait_stream(self.readers.pop())
        _pytorch.capture.copy_each(
            list(self._buffers.values()), [_pytorch.span_of(arguments[each]) for each in self._buffers]
        )
        self._replay()
        results = tuple(make(arguments) for make in self._makers)
        arguments.clear()
        return results


def _constant(result: object) -> Callable[[list[Any]], object]:
    return lambda _: result


def _alias_of(result: torch.Tensor) -> Callable[[list[Any]], object]:
    return lambda _: result.detach()


def _is_cheap_to_copy(result: torch.Tensor) -> bool:
    """A copy would not have the gaps and repeats of a tensor that does not just fill its storage."""
    fills_storage = result.nbytes == result.untyped_storage().nbytes() and 0 not in result.stride()
    return fills_storage and result.nbytes <= _SMALL_RESULT_BYTES


def _copy_of(result: torch.Tensor) -> Callable[[list[Any]], object]:
    return lambda _: result.clone()


def _byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _view_of_input(result: torch.Tensor, position: int, recorded: torch.Tensor) -> Callable[[list[Any]], object]:
    """It must view what the caller passes, which may have been copied, and must keep nothing of this call alive."""
    dtype, sizes, strides = result.dtype, result.shape, result.stride()
    distance = _byte_offset(result) - _byte_offset(recorded)

    def make(arguments: list[Any]) -> torch.Tensor:
        viewed: torch.Tensor = arguments[position]
        offset = (_byte_offset(viewed) + distance) // dtype.itemsize
        if viewed.dtype == dtype:
            return viewed.detach().as_strided(sizes, strides, offset).detach()
        view = viewed.detach()  # which shares its version counter
        view.data = viewed.new_empty(0, dtype=dtype).set_(viewed.untyped_storage(), offset, sizes, strides)
        return view

    return make
