"""Bad input raises eager's kind of error, and leaves the process as it was."""

import os
import pathlib
import re
import resource
import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from eager import assert_like_eager, compile_whole
from fusile import _fusile
from fusile._frontend import import_fx
from fusile._pytorch import calls

FAULTS = {
    "index": lambda x, at: x[at],
    "index_select": lambda x, at: x.index_select(0, at),
    "embedding": lambda x, at: F.embedding(at, x[:, None]),
    "gather": lambda x, at: x.gather(0, at),
    "scatter": lambda x, at: x.scatter(0, at, 1),
    "index_put": lambda x, at: x.index_put((at,), x[0], accumulate=True),
    "floor division": lambda x, at: x // (at - len(x)),
    "remainder": lambda x, at: (x % (at - len(x))).sum(),
}


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_in_the_last_threads_share(name, four_threads):
    fn, compiled = FAULTS[name], compile_whole(FAULTS[name])
    x = torch.arange(2**19)
    bad = torch.cat([x[1:], torch.tensor([len(x)])])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(x, bad)
    with pytest.raises(eager.type, match="ZeroDivisionError" if "ZeroDivision" in str(eager.value) else "out of range"):
        compiled(x, bad)
    assert_like_eager(fn, x, x.flip(0), compiled=compiled)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def held_bytes(device):
    return resident_bytes() if device == "cpu" else torch.cuda.memory_allocated()


@pytest.mark.parametrize("length", [2**50, 2**62])  # the second overflows a count of bytes
def test_a_temporary_that_does_not_fit(length, device):
    def fn(x, repeats):
        held = (x + 1) @ x[:4]
        return (held[0, :1].expand(repeats) + 1).sort().values[0] + held

    compiled = compile_whole(fn, dynamic=True)
    x = torch.zeros(2**21 + 64, 4, device=device)  # large enough that malloc returns it to the system when it is freed
    with pytest.raises(RuntimeError) as eager:
        fn(x, length)
    assert_like_eager(fn, x, 5, compiled=compiled)
    before = held_bytes(device)
    for _ in range(8):
        with pytest.raises(eager.type, match=r"allocate|overflow"):
            compiled(x, length)
    assert held_bytes(device) - before < x.nbytes


def test_memory_does_not_grow_with_calls(device):
    compiled = torch.compile(lambda x: ((x + 1) @ x, x.exp().sort().values.T, len(x)), backend="fusile", dynamic=True)
    x = torch.randn(4, 4, device=device)
    for _ in range(1000):
        compiled(x)

    def growth():
        before = resident_bytes()
        for _ in range(100_000):
            compiled(x)
        return resident_bytes() - before

    # The smallest leak, of 32 bytes a call, would come to 3 MB each time. A driver may grow its buffers once.
    assert growth() < 2**20 or growth() < 2**20


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_a_compilation(interruptible, monkeypatch):
    def many_kernels(x):
        return [x[: 9 + k].log_softmax(1) for k in range(150)]

    inside, finished = threading.Event(), []

    class Importer(_fusile.Importer):
        def compile(self, *arguments):
            inside.set()
            # An interruption that waited for the compiler to return would come after `extend` has.
            finished.extend(map(_fusile.Importer.compile, [self], *zip(arguments)))

    monkeypatch.setattr(import_fx, "Importer", Importer)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: inside.wait(60) and os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            compile_whole(many_kernels)(torch.randn(200, 50))
    assert finished == []
    monkeypatch.undo()
    assert_like_eager(lambda x: x.softmax(0), torch.randn(5))


def test_an_internal_error_in_lowering_leaves_a_script_for_that_operator(monkeypatch):
    class Importer(_fusile.Importer):
        def call(self, callee, *arguments):
            if callee is calls.callee(torch.ops.aten.repeat.default, None):
                raise _fusile.InternalError("planted")
            return super().call(callee, *arguments)

    monkeypatch.setattr(import_fx, "Importer", Importer)
    with pytest.raises(Exception, match="planted") as raised:
        compile_whole(lambda x: x.sin().t().repeat(x.shape[0], 1) + 1, dynamic=True)(torch.ones(3, 5))
    script = re.search(r"This reproduces it: python (\S+)", str(raised.value))[1]
    source = pathlib.Path(script).read_text()
    assert "like((5, 3), (1, 5)" in source and "repeat.default(input_0, [3, 1])" in source and "sin" not in source
    with pytest.raises(Exception, match="planted"):
        runpy.run_path(script)
    monkeypatch.undo()
    runpy.run_path(script)
