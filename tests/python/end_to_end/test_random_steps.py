"""Random training steps against eager. FUSILE_TEST_GRAPHS sets how many run, and FUSILE_TEST_SEED the first seed."""

import json
import os
import subprocess
import sys

import pytest
import torch

import random_step
from fusile._backend import Backend, Debug

FIRST = int(os.environ.get("FUSILE_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUSILE_TEST_GRAPHS", "12")))


def observe(step, run, device, shared_rows=0, overwritten=None):
    """The outputs, the states and the gradients. `overwritten` is a position among the inputs and the outputs."""
    x, weights, *states = random_step.arguments(20, 16, device, shared_rows=shared_rows)
    outputs = run(x, weights, *states)
    loss, seen = step.loss(outputs), [each.detach().clone() for each in (*outputs, *states)]
    if overwritten is not None:
        [x, weights[1], *states, *outputs[:2]][overwritten].detach().add_(1)
    return seen, torch.autograd.grad(loss, [x, *weights], allow_unused=True)


def outcome(*arguments, **keywords):
    try:
        return observe(*arguments, **keywords)
    except RuntimeError as error:
        return error


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_step_matches_eager(seed, device):
    step = random_step.random_step(seed)
    print(step.source)
    function = step.function()
    compiled = torch.compile(function, backend=Backend(debug=Debug(schedule_seed=seed)), fullgraph=True)
    expected = observe(step, function, device)
    torch.testing.assert_close(observe(step, compiled, device), expected)

    # Fusile saves other tensors than eager does, so either may be the one to notice a write.
    for overwritten in range(6):
        actual = outcome(step, compiled, device, overwritten=overwritten)
        if isinstance(actual, RuntimeError):
            assert "modified by an inplace operation" in str(actual)
        else:
            torch.testing.assert_close(actual, expected)

    actual, expected = (outcome(step, run, device, shared_rows=5) for run in (compiled, function))
    if isinstance(expected, RuntimeError):
        assert str(actual) == str(expected)
    else:
        torch.testing.assert_close(actual, expected)


def test_random_steps_need_little_more_memory_than_in_eager(device):
    command = [sys.executable, random_step.__file__, device, *map(str, SEEDS)]
    peaks = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len(peaks) == len(SEEDS)
    for seed, (ours, eager) in peaks.items():
        assert ours <= 1.25 * eager + (32 << 20), random_step.random_step(int(seed)).source
