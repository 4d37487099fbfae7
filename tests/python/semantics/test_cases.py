"""The programs of benchmarks/workloads/cases.py, under the comparison of benchmarks/check.py."""

import pytest
import torch

from check import compare
from fusile._backend import Backend
from workloads import select

CASES = select("cases")
LIBRARY_CALLS = {"aten.mm.default", "aten.convolution.default", "report_cases.memory_order.default"}


@pytest.mark.parametrize("name", CASES)
def test_a_hard_case_is_generated_and_matches_eager(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    functions = []
    compare(CASES[name], device, Backend(lambda function, _: functions.append(function)))
    assert functions
    assert {call for function in functions for call in function.library_calls} <= LIBRARY_CALLS
