"""A seeded handful of what benchmarks/architectures.py runs: one of each family."""

import random

import pytest

from architectures import check
from workloads.small_models import FAMILIES

_DICE = random.Random(0)


@pytest.mark.parametrize("name", [_DICE.choice(names) for names in FAMILIES.values()])
def test_results_and_gradients_match_eager(name, device):
    verdict, graphs, _ = check(name, device, seed=1)
    assert (verdict, graphs > 0) == ("matches", True)
