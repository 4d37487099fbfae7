"""Functions that use streams of their own, and memory that a stream is still reading."""

import pytest
import torch

import fusile
from eager import compile_whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LONG = 4 * 10**9  # cycles


def test_work_runs_on_the_stream_that_the_function_chose():
    side = torch.cuda.Stream()

    def fn(x, y):
        with torch.cuda.stream(side):
            late = x.sin() + 1
        return late, y * 2

    compiled, x, y = compile_whole(fn), torch.zeros(4096, device="cuda"), torch.ones(4096, device="cuda")
    # Loading a kernel waits for the whole device, so each runs once beforehand.
    compiled(x.fill_(0), y)[1].sum().item()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        x.fill_(1)
    late, early = compiled(x, y)
    assert early.sum().item() == 8192 and not side.query()
    side.synchronize()
    torch.testing.assert_close(late, x.sin() + 1)


def test_streams_wait_for_each_other_forward_and_backward():
    side = torch.cuda.Stream()

    def fn(x):
        y = (x @ x).tanh()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = (y @ y).sin()
            done = torch.cuda.Event()
            done.record(side)
        done.wait(torch.cuda.current_stream())
        return (z * y).sum()

    x = (torch.randn(1024, 1024, device="cuda", dtype=torch.float64) / 32).requires_grad_()
    compiled = torch.compile(fn, backend="fusile")
    for _ in range(3):
        torch.testing.assert_close(*([y, *torch.autograd.grad(y, x)] for y in (compiled(x), fn(x))))
    assert fusile.explain(fn, x).kernels


@torch.library.custom_op("streams_test::pinned", mutates_args=())
def pinned(x: torch.Tensor) -> torch.Tensor:
    return x.pin_memory()


pinned.register_fake(torch.empty_like)


def test_pinned_memory_is_not_reused_while_it_is_copied():
    def fn(x):
        staged = pinned(x)
        return staged.to("cuda", non_blocking=True), (staged * 2).sort().values

    compiled, x = compile_whole(fn), torch.ones(1 << 16)
    compiled(x)
    torch.cuda._sleep(LONG)
    assert (compiled(x)[0] == 1).all()


@pytest.mark.parametrize("read", [lambda y: y, lambda y: y[1:]])
def test_a_replay_waits_for_a_stream_that_reads_its_last_result(read):
    compiled, side = compile_whole(lambda x: x.sin() + 1, mode="reduce-overhead"), torch.cuda.Stream()
    x = torch.zeros(1 << 20, device="cuda")
    for _ in range(4):
        compiled(x)
    y = read(compiled(x))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        copy = y.clone()
    y.record_stream(side)
    del y
    x.fill_(1)
    for _ in range(4):
        compiled(x)
    torch.cuda.synchronize()
    assert (copy == 1).all()


def test_record_stream_still_reaches_the_allocator():
    test_a_replay_waits_for_a_stream_that_reads_its_last_result(lambda y: y)
    side, x = torch.cuda.Stream(), torch.zeros(1 << 22, device="cuda")
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
    x.record_stream(side)
    address = x.data_ptr()
    del x
    assert torch.zeros(1 << 22, device="cuda").data_ptr() != address
