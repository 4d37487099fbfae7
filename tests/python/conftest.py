import os
import tempfile

import pytest
import torch

pytest.register_assert_rewrite("attention", "eager")

# Tests neither read nor fill the user's cache.
_cache = tempfile.TemporaryDirectory()
os.environ["FUSILE_CACHE_DIR"] = _cache.name


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_compiler():
    """No test sees what another has compiled or drawn, nor the TF32 that transformers' Trainer turns on."""
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    # That leaves "ieee", which Dynamo's guards tell from the default.
    for settings in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        settings.fp32_precision = "none"
