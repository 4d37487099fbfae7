"""The option `cuda_graphs`: decides, call by call, whether to run normally, to record, or to replay.

A recording has every address built in. An input is taken to stay where it is, as a parameter does, and is checked on
each call. One that has moved twice is copied into a buffer from then on. A call is recorded when its sizes and
addresses come for the second time, so the first run compiles variants and warms libraries up.
"""

import collections
import logging
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusile import _pytorch
from fusile._fusile import Function, addresses_of
from fusile._runtime.capturable import device_of, pinned_inputs
from fusile._runtime.recording import Recording, output_owners

log = logging.getLogger("fusile")

_MOST_SHAPES = 8
# For one shape. Each recording has its own temporaries, so few are kept, and making them must not go on for ever.
_MOST_KEPT = 3
_MOST_MADE = 16
_MOST_COPIED_BYTES = 64 << 20
_MOVES_BEFORE_COPYING = 2

# The stream, whether inference mode is on, and the address of each tensor, or 0 if it is copied.
_Key = tuple[int, bool, list[int]]


@dataclass
class _Shape:
    """What is known of the calls with one set of sizes."""

    addresses: list[int]
    moves: collections.Counter[int] = field(default_factory=collections.Counter)
    unstable_inputs: set[int] = field(default_factory=set)
    seen: collections.deque[_Key] = field(default_factory=lambda: collections.deque(maxlen=_MOST_KEPT))
    threads: set[int] = field(default_factory=set)
    recordings: list[tuple[_Key, Recording]] = field(default_factory=list)
    made: int = 0


class Replayer:
    """Runs in the place of `run`, the compiled `module`, in which there is no obstacle to capture."""

    def __init__(self, module: fx.GraphModule, run: Function, is_backward: bool) -> None:
        self._boxed_call = True
        self._run = run
        self._is_backward = is_backward
        self._device = device_of(module) or torch.device("cpu")
        self._pinned = pinned_inputs(module)
        traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._tensors = [position for position, value in enumerate(traced) if isinstance(value, torch.Tensor)]
        self._integers = [position for position, value in enumerate(traced) if isinstance(value, torch.SymInt)]
        self._resizable = [position for position in self._tensors if not _pytorch.is_static(traced[position])]
        self._shapes: dict[Hashable, _Shape] = {}
        self._told: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> object:
        stream = _pytorch.capture.current_stream(self._device)
        if stream is not None:
            with self._lock:
                found = self._recording_for(arguments, stream)
                if isinstance(found, Recording):
                    return found.replay(arguments)
                if found and found not in self._told:
                    log.warning("a call is not replayed as a CUDA graph, since %s", found)
                    self._told.add(found)
        return self._run(arguments)

    def _recording_for(self, arguments: list[Any], stream: int) -> Recording | str:
        """Or else why there is none, which is empty if there will be one next time."""
        sizes = (
            *(arguments[position] for position in self._integers),
            *((arguments[position].shape, arguments[position].stride()) for position in self._resizable),
        )
        addresses = addresses_of([arguments[position] for position in self._tensors])
        if sizes not in self._shapes and len(self._shapes) == _MOST_SHAPES:
            return f"it has met more than {_MOST_SHAPES} shapes"
        shape = self._shapes.get(sizes) or self._shapes.setdefault(sizes, _Shape(list(addresses)))
        self._note_moves(shape, addresses)
        copied = [
            index for index in shape.unstable_inputs if not self._is_saved_by_a_replay(arguments[self._tensors[index]])
        ]
        for index in copied:
            addresses[index] = 0

        if copied:  # a copy would hide an overlap
            self._run.check_overlap(arguments)
        key = (stream, torch.is_inference_mode_enabled(), addresses)
        for recorded, recording in shape.recordings:
            if recorded == key and recording.is_free():
                return recording
        # Libraries make their handles and plans for each thread, which they cannot do during a capture.
        if key not in shape.seen or threading.get_ident() not in shape.threads:
            shape.threads.add(threading.get_ident())
            shape.seen.append(key)
            return ""
        return self._record(shape, key, arguments, [self._tensors[index] for index in copied])

    def _note_moves(self, shape: _Shape, addresses: list[int]) -> None:
        for index in shape.unstable_inputs:
            shape.addresses[index] = addresses[index]
        if addresses == shape.addresses:
            return
        for index, position in enumerate(self._tensors):
            if addresses[index] != shape.addresses[index] and position not in self._pinned:
                shape.moves[index] += 1
        shape.addresses = list(addresses)
        shape.unstable_inputs = {index for index, moves in shape.moves.items() if moves >= _MOVES_BEFORE_COPYING}

    def _is_saved_by_a_replay(self, tensor: torch.Tensor) -> bool:
        """Such a tensor comes back to its address each time that its forward pass is replayed."""
        return self._is_backward and _pytorch.storage_of(tensor) in output_owners

    def _record(self, shape: _Shape, key: _Key, arguments: list[Any], copied: list[int]) -> Recording | str:
        if sum(_pytorch.span_of(arguments[position]).nbytes for position in copied) > _MOST_COPIED_BYTES:
            return f"more than {_MOST_COPIED_BYTES >> 20} MiB of its inputs keep moving"
        if shape.made == _MOST_MADE:
            return "it has been recorded too often"
        if len(shape.recordings) == _MOST_KEPT:
            outdated = [entry for entry in shape.recordings if entry[0] != key]
            if not outdated:
                return f"the results of {_MOST_KEPT} replays are still in use"
            shape.recordings.remove(outdated[0])
        shape.made += 1
        shape.recordings.append((key, Recording(self._run, arguments, copied, self._device)))
        return shape.recordings[-1][1]
