"""Random programs, under random plans and schedules, against eager.

FUSILE_TEST_GRAPHS sets how many programs run, and FUSILE_TEST_SEED the seed of the first.
"""

import os

import pytest
import torch

from against_eager import assert_close, assert_identical
from fusile._backend import Debug
from random_program import random_program
from watched import Watched

BATCH = 100
FIRST = int(os.environ.get("FUSILE_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUSILE_TEST_GRAPHS", BATCH)))
# A GPU scatters under its pointwise schedule.
KINDS = {
    "cpu": {"pointwise", "transpose", "horizontal", "reduction", "scan", "scatter"},
    "cuda": {"pointwise", "transpose", "horizontal", "reduction", "scan"},
}


def whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def share_memory(left, right):
    return right.numel() > 0 and torch._C._is_alias_of(left, right)


def layouts(tensors):
    """The strides that matter, and where each tensor lies from the first one that shares its memory."""

    def layout(tensor):
        first = next(index for index, other in enumerate(tensors) if share_memory(tensor, other))
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        return strides, first, tensor.storage_offset() - tensors[first].storage_offset()

    return [layout(tensor) if tensor.numel() else None for tensor in tensors]


def check(program, backend, device):
    function = program.function()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=program.calls > 1)
    for call in range(program.calls):
        our_inputs, their_inputs = program.arguments(call, device), program.arguments(call, device)
        ours, theirs = compiled(*our_inputs), function(*their_inputs)
        for actual, expected, is_exact in zip(ours, theirs, program.exact, strict=True):
            (assert_identical if is_exact else assert_close)(actual, expected)
        for actual, expected in zip(our_inputs, their_inputs, strict=True):
            assert_identical(whole_storage(actual), whole_storage(expected))
        assert layouts(our_inputs + ours) == layouts(their_inputs + theirs)


@pytest.mark.parametrize("seeds", [SEEDS[i : i + BATCH] for i in range(0, len(SEEDS), BATCH)], ids=lambda s: s.start)
def test_random_programs_match_eager(seeds, device):
    kinds, failures = set(), []

    def note_kinds(function):
        kinds.update(step["schedule"] for step in function.steps if "schedule" in step)

    for seed in seeds:
        program = random_program(seed, device)
        try:
            check(program, Watched(note_kinds, debug=Debug(schedule_seed=seed)), device)
        except Exception as error:
            failures.append(f"seed {seed}:\n{program}{type(error).__name__}: {error}")
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    if len(seeds) == BATCH:
        assert kinds >= KINDS[device]
