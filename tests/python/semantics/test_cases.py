"""The programs of benchmarks/workloads/cases.py, under the comparison of benchmarks/check.py."""

import pytest
import torch

from check import compare
from watched import Watched, library_calls
from workloads import select

CASES = select("cases")
LIBRARY_CALLS = {"aten.mm.default", "aten.convolution.default", "report_cases.memory_order.default"}


@pytest.mark.parametrize("name", CASES)
def test_a_hard_case_is_generated_and_matches_eager(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    functions = []
    compare(CASES[name], device, Watched(functions.append))
    assert functions
    assert {call for function in functions for call in library_calls(function)} <= LIBRARY_CALLS
