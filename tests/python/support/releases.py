"""Marks for what an older PyTorch gets wrong under any backend."""

import pytest
import torch


def fails_in_2_11(value, reason):
    return pytest.param(value, marks=pytest.mark.xfail(torch.__version__.startswith("2.11."), reason=reason))
