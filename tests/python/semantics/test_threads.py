"""CPU kernels on PyTorch's threads."""

import pytest
import torch

from against_eager import random

FUNCTIONS = {
    "full sum": lambda x: x.sum(),
    "three long rows": lambda x: x.view(3, -1).softmax(1),
    "columns": lambda x: x.var(0),
    "rows and columns": lambda x: torch.cat([x.sum(1), x.sum(0)]),
    "scan": lambda x: x.cumsum(0),
    "transpose": lambda x: x.t().contiguous().exp(),
    "pieces": lambda x: torch.cat([x[:, i : 9 * i + 1].exp() for i in range(20)], 1),
}


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_do_not_depend_on_the_number_of_threads(name):
    compiled, x = torch.compile(FUNCTIONS[name], backend="fusile"), random(1500, 1001, device="cpu")
    results = []
    for threads in (1, 2, 3, 16):
        torch.set_num_threads(threads)
        results.append(compiled(x))
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_forked_data_loader_worker_runs_kernels():
    compiled, x = torch.compile(FUNCTIONS["columns"], backend="fusile"), random(1500, 1001, device="cpu")
    expected = compiled(x)
    # A worker has one thread, for which Dynamo would trace again. It cannot after a fork, if the machine has a GPU.
    torch.set_num_threads(1)
    compiled(x)
    torch.set_num_threads(2)
    loader = torch.utils.data.DataLoader([x], None, collate_fn=compiled, num_workers=1, timeout=60)
    assert torch.equal(next(iter(loader)), expected)
