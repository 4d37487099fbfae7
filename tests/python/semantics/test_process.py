"""Fusile as a guest in a process, whatever state that is in."""

import pathlib
import time

import pytest
import torch
import torch.nn.functional as F

import fusile
import processes
from eager import compile_whole


def test_kernels_need_little_stack():
    source = """
        import torch

        def fn(x, w):
            norm = torch.nn.functional.layer_norm(x.sin().exp(), x.shape[1:])
            return norm, x.t().contiguous(), x.sum(0), w @ w, x.cumsum(0)

        inputs = torch.randn(64, 60_000), torch.randn(512, 512)
        expected = fn(*inputs)
        actual = torch.compile(fn, backend="fusile", options={"matmul": "generated"})(*inputs)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        print("right")
    """
    assert processes.run(source, OMP_STACKSIZE="128K") == "right\n"


def test_flushing_subnormals_while_compiling_leaves_no_trace():
    def fn(x):
        return x * 1e-40, x.clamp(max=1e-41), torch.full_like(x, 1e-40, dtype=torch.bfloat16), (x * 1e-30).log()

    compiled, x = compile_whole(fn, dynamic=True), torch.tensor([1e30, 1e-10, 1.0])
    torch.set_flush_denormal(True)
    try:
        compiled(x)
        assert torch.tensor(1e-30) * 1e-10 == 0, "the caller's mode is back"
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(compiled(x), fn(x), atol=0, rtol=1e-6)


def test_memory_that_may_not_be_executed_is_a_plain_error():
    source = """
        import ctypes, struct, torch

        torch.compile(lambda x: x + 1, backend="fusile")(torch.ones(3))
        # A filter for this process alone: mprotect with PROT_EXEC fails with EPERM, as under MemoryDenyWriteExecute.
        number = {"x86_64": 10, "aarch64": 226}[__import__("platform").machine()]
        steps = [(0x20, 0, 0, 0), (0x15, 0, 3, number), (0x20, 0, 0, 32), (0x45, 0, 1, 4)]
        steps += [(6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        libc = ctypes.CDLL(None)
        assert libc.prctl(38, 1, 0, 0, 0) == 0
        assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
        try:
            torch.compile(lambda x: x * 2, backend="fusile")(torch.ones(3))
        except RuntimeError as error:
            print(error)
    """
    message = processes.run(source)
    assert "may not make memory executable" in message
    assert "internal error" not in message


def resident_megabytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) >> 8


@pytest.mark.parametrize("is_asked", [True, False])
def test_idle_temporaries_are_given_back(is_asked):
    compiled, x = compile_whole(lambda x: (x[:, None] * x).cumsum(0).sum()), torch.ones(6000)
    compiled(x)
    held = resident_megabytes()
    if is_asked:
        fusile.empty_cache()
    deadline = time.monotonic() + (0 if is_asked else 120)
    while resident_megabytes() > held - 100 and time.monotonic() < deadline:
        time.sleep(0.5)
    assert resident_megabytes() <= held - 100


def test_the_profiler_sees_each_library_call_once(device):
    def fn(x, w):
        return F.conv2d(F.scaled_dot_product_attention(x, x, x), w).sort().values.double() @ x[0, 0].double()

    inputs = torch.randn(2, 2, 64, 64, device=device), torch.randn(2, 2, 3, 1, device=device)
    compiled = compile_whole(fn)
    compiled(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*inputs)
    names = [event.name for event in profile.events()]
    assert [names.count(f"aten::{name}") for name in ("convolution", "mm")] == [1, 1]
    assert any("attention" in name for name in names)


def test_the_backend_takes_a_name():
    def backend(module, inputs):
        return torch._dynamo.lookup_backend("fusile")(module, inputs, name="step")

    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2


def test_a_gpu_that_has_no_back_end_is_left_to_eager(monkeypatch, caplog):
    from fusile._frontend import eager_fallback

    module = torch.fx.symbolic_trace(lambda x: x + 1)
    with torch._subclasses.FakeTensorMode():
        module.graph.find_nodes(op="placeholder")[0].meta["example_value"] = torch.empty(1, device="cuda:0")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(eager_fallback, "_obstacle_on", eager_fallback._obstacle_on.__wrapped__)
    assert torch._dynamo.lookup_backend("fusile")(module, [])(1) == 2
    assert "ROCm" in caplog.text


def test_a_long_graph_compiles_on_a_thread_with_a_small_stack():
    source = """
        import threading, torch

        def fn(x):
            for _ in range(300):
                x = x.sin() + 1
            return x

        torch.compile(lambda x: x + 1, backend="fusile")(torch.ones(3))
        threading.stack_size(256 << 10)
        thread = threading.Thread(target=lambda: print(len(torch.compile(fn, backend="fusile")(torch.ones(3)))))
        thread.start()
        thread.join()
    """
    assert processes.run(source) == "3\n"
