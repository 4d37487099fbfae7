import pytest
import torch

pytest.register_assert_rewrite("eager")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_compiler():
    """No test sees what another has compiled or drawn."""
    torch.compiler.reset()
    torch.manual_seed(0)
