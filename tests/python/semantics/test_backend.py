"""The backend as `torch.compile` finds and calls it."""

import logging
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from eager import assert_like_eager, compile_whole


def test_needs_no_import():
    program = "import torch; print(torch.compile(lambda x: x * 2 + 1, backend='fusile')(torch.arange(3)).tolist())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1, 3, 5]\n"


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'. Valid modes: 'default'"),
        ({"options": {"x": 1}}, "no option 'x', nor has Inductor. Valid"),
    ],
)
def test_unknown_mode_or_option_lists_the_valid_ones(kwargs, message):
    with pytest.raises(RuntimeError, match=message):
        compile_whole(torch.relu, **kwargs)(torch.ones(3))


def test_logs_each_compilation(caplog):
    with caplog.at_level(logging.INFO, logger="fusile"):
        compile_whole(lambda x: x + 1)(torch.ones(3))
    assert "compiled a graph of 3 nodes" in caplog.text


def test_each_call_returns_fresh_memory(device):
    compiled = compile_whole(lambda x: (x @ x).relu() @ x + 1)
    first = compiled(torch.ones(4, 4, device=device))
    compiled(torch.zeros(4, 4, device=device))
    assert first.tolist() == [[17] * 4] * 4


def test_keeps_no_tensor_alive(device):
    compiled = compile_whole(lambda x: (x.logcumsumexp(-1) + 1, x @ x))
    compiled(torch.randn(4, 4, device=device))
    argument = torch.randn(4, 4, device=device)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (argument, *compiled(argument))]
    del argument
    assert [storage() for storage in storages] == [None] * 3


def test_inference_mode_may_come_and_go(device):
    def fn(bias, x):
        return torch.addmm(bias, x, x).tanh()

    arguments = torch.randn(5, device=device), torch.randn(5, 5, device=device)
    with torch.inference_mode():
        assert_like_eager(fn, *arguments)
    assert_like_eager(fn, *arguments)


def test_many_threads_call_one_function(device):
    def fn(x):
        return ((x @ x.T).softmax(-1) @ x).logcumsumexp(-1) * 2

    # In PyTorch 2.11, `fullgraph` and `dynamic` set and restore global state on each call, which threads corrupt.
    compiled = torch.compile(fn, backend="fusile")
    arguments = [torch.randn(rows, 24, device=device) for rows in range(2, 22)] * 10
    for argument in arguments[1:3]:  # the second size makes the rows symbolic
        compiled(argument)
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(compiled, arguments)), list(map(fn, arguments)))


def test_running_out_of_memory_raises_pytorchs_error():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        compile_whole(lambda x: x.expand(2**60) + 1)(torch.ones(1))


def test_kernels_show_in_the_profiler(device):
    compiled, x = compile_whole(lambda x: (x + 1).relu()), torch.randn(8, device=device)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    assert [event.name for event in profile.events() if event.name.startswith("fusile")] == ["fusile::add_relu"]
