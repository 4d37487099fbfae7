"""What only a real GPU can show. The generated CUDA itself is tested without one, in tests/cpp/gpu."""

import gc
import re
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import fusile
from eager import assert_like_eager

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def compiled(fn, **kwargs):
    return torch.compile(fn, backend="fusile", fullgraph=True, **kwargs)


def block(x, weight):
    """A library call, a pointwise kernel, a row reduction, and a split reduction that needs scratch memory."""
    hidden = F.gelu(x @ weight)
    return hidden.softmax(-1), hidden.square().mean()


def block_inputs():
    return torch.randn(4096, 256, device="cuda"), torch.randn(256, 512, device="cuda") / 16


def test_runs_on_the_current_stream():
    run = compiled(block)
    x, weight = block_inputs()
    run(x, weight)
    fresh = torch.randn_like(x)
    expected = block(fresh, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would overtake the copy.
        torch.cuda._sleep(200_000_000)
        x.copy_(fresh)
        actual = run(x, weight)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected)


def test_a_call_does_not_wait_for_the_device():
    run = compiled(block)
    inputs = block_inputs()
    run(*inputs)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.Event()
    slept.record()
    run(*inputs)
    assert not slept.query()


def test_a_captured_graph_replays_after_the_compiled_function_is_gone():
    run = compiled(block)
    x, weight = block_inputs()
    run(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run(x, weight)
    del run
    torch._dynamo.reset()
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(outputs, block(x, weight))


def test_a_new_variant_compiles_during_capture():
    run = compiled(lambda x: (x * 3).relu())
    memory = torch.randn(2**20 + 1, device="cuda")
    run(memory[:-1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run(memory[1:])
    graph.replay()
    assert torch.equal(output, (memory[1:] * 3).relu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_misaligned_inputs(dtype):
    def fn(x, y):
        return x + y, (x * y).amax(-1)

    run = compiled(fn)
    memory = torch.randn(2, 2**21 + 8, device="cuda", dtype=dtype)
    for offsets in [(0, 0), (1, 0), (0, 3), (4, 2), (0, 0)]:
        x, y = (row[offset : offset + 2**21].view(-1, 1024) for row, offset in zip(memory, offsets, strict=True))
        torch.testing.assert_close(run(x, y), fn(x, y), rtol=0, atol=0)


def test_runs_on_a_thread_that_has_not_used_cuda():
    run = compiled(lambda x: x * 2 + 1)
    x = torch.randn(1000, device="cuda")
    run(x)
    results = []
    thread = threading.Thread(target=lambda: results.append(run(x)))
    thread.start()
    thread.join()
    assert torch.equal(results[0], x * 2 + 1)


def test_split_reductions_repeat_bit_for_bit():
    run = compiled(lambda x: (x.sum(), x.sum(0)))
    x = torch.randn(2**16, 96, device="cuda")
    first = run(x)
    torch.testing.assert_close(first, (x.double().sum().float(), x.double().sum(0).float()), rtol=1e-5, atol=1e-3)
    for _ in range(5):
        torch.testing.assert_close(run(x), first, rtol=0, atol=0)


def test_more_elements_than_32_bits_can_index():
    if torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GiB of free GPU memory")
    rows, columns = 2**16 + 3, 2**15 + 1
    x = torch.zeros(rows, columns, dtype=torch.int8, device="cuda")
    x[-1, -1], x[-2, 0] = 5, 7
    shifted, by_row, by_column, total = compiled(lambda x: (x + 1, x.amax(1), x.amax(0), x.sum()))(x)
    assert (shifted[-1, -1], shifted[-2, 0], shifted.amin()) == (6, 8, 1)
    assert torch.equal(by_row, x.amax(1))
    assert torch.equal(by_column, x.amax(0))
    assert total == 12


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_casts_match_eager_even_out_of_range(source):
    targets = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.bfloat16]

    def fn(x):
        return [x.to(dtype) for dtype in targets]

    special = [0.0, -0.0, 1e-40, 1e-7, 0.5, -1.5, 200.7, -200.7, 7e4, -7e4, 3e9, -3e9, 1e19, -1e19, 1e39, -1e39]
    x = torch.tensor([*special, float("nan")], dtype=torch.float64, device="cuda").to(source)
    torch.testing.assert_close(compiled(fn)(x), fn(x), rtol=0, atol=0, equal_nan=True)


def test_an_index_out_of_range_is_a_device_side_assertion():
    # The assertion ruins the context, so it gets a process of its own.
    program = (
        "import torch\n"
        "run = torch.compile(lambda table, ids: table[ids] + 1, backend='fusile')\n"
        "run(torch.ones(4, 8, device='cuda'), torch.tensor([1, 4], device='cuda')).cpu()\n"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "index out of range" in result.stderr
    assert "device-side assert" in result.stderr


def test_attention_stays_fused_under_a_mask_that_repeats_along_the_keys():
    def attend(x, rows):
        return F.scaled_dot_product_attention(x, x, x, rows[:, None].expand(2, 1, -1, 128), scale=0.1)

    x, rows = torch.randn(2, 4, 128, 64, device="cuda").bfloat16(), torch.ones(128, dtype=torch.bool, device="cuda")
    actual, expected = compiled(attend)(x, rows), attend(x, rows)
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)
    assert actual.stride() == expected.stride()
    assert [kernel.schedule for kernel in fusile.explain(attend, x, rows).kernels] == ["attention"]
    (fallback,) = fusile.explain(attend, x, rows, options={"matmul": "aten"}).fallbacks
    assert "attention" in fallback


def odd_linear_layers(x, up, bias, down):
    hidden = F.linear(x, up, bias)
    return hidden, hidden[:, 3:].t(), hidden.sign() @ down


def odd_gradients(x, up, bias, down):
    gradient = torch.addmm(x[:, :1], x, up.t(), beta=2).sign()
    return gradient @ up, torch.addmm(up, gradient.t(), x, alpha=-1)


@pytest.mark.parametrize("fn", [odd_linear_layers, odd_gradients])
@pytest.mark.parametrize(("rows", "is_padded"), [(8191, True), (40, False)])
def test_large_products_are_padded_and_keep_eagers_values_and_strides(fn, rows, is_padded, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_DUMP", str(tmp_path))
    # Sums of these are exact in any order.
    shapes = [(rows, 1001), (2003, 1001), (2003,), (2003, 1501)]
    arguments = [torch.randint(-1, 2, shape, device="cuda").half() for shape in shapes]
    assert_like_eager(fn, *arguments, compiled=compiled(fn))
    widths = re.findall(r"(\d+)\] result", next(tmp_path.glob("*lowered.graph")).read_text())
    assert {int(width) % 8 == 0 for width in widths} == {is_padded}


@pytest.mark.parametrize("words", [50257, 30522, 30524])
def test_a_large_vocabulary_is_written_in_place(words):
    x, weight = (torch.randint(-1, 2, (rows, 256), device="cuda").half() for rows in (4096, words))
    assert_like_eager(lambda x, weight: F.linear(x, weight), x, weight)
    report = fusile.explain(lambda x, weight: F.linear(x, weight), x, weight)
    assert sum(kernel.bytes for kernel in report.kernels) < x.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_tiny_products_are_generated(dtype):
    def fn(x, weight, bias):
        hidden = torch.addmm(bias, x, weight, beta=2, alpha=-1).sign()
        return hidden @ weight.T, torch.baddbmm(bias[:3], hidden.view(2, 3, -1), hidden.view(2, 3, -1).mT)

    arguments = [torch.randint(-1, 2, shape, device="cuda").to(dtype) for shape in [(6, 64), (64, 33), (33,)]]
    assert_like_eager(fn, *arguments)
    assert not fusile.explain(fn, *arguments).fallbacks
    assert fusile.explain(fn, *arguments, options={"matmul": "aten"}).fallbacks


def test_an_outer_product_of_any_size_fuses_as_elementwise_work():
    def fn(frequencies, positions):
        return (frequencies[None, :, None] @ positions[None, None]).mT.cos()

    arguments = torch.rand(256, device="cuda"), torch.arange(4099.0, device="cuda")
    assert_like_eager(fn, *arguments, compiled=compiled(fn, dynamic=True))
    report = fusile.explain(fn, *arguments)
    assert (len(report.kernels), report.fallbacks) == (1, [])


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_convolutions_bias_is_added_by_the_next_kernel(dims):
    def fn(x, filters, bias):
        image = getattr(F, f"conv{dims}d")(x, filters, bias)
        return image.relu(), image[1:]

    shapes = [(2, 8, *[6] * dims), (5, 8, *[3] * dims), (5,)]
    arguments = [torch.randint(-1, 2, shape, device="cuda").half() for shape in shapes]
    assert_like_eager(fn, *arguments)
    assert any("aten.convolution.default" in kernel.ops for kernel in fusile.explain(fn, *arguments).kernels)


@pytest.mark.parametrize("eager_random", [False, True])
def test_attention_with_dropout_stays_fused_unless_eagers_numbers_are_wanted(eager_random):
    def attend(x, rows):
        return F.scaled_dot_product_attention(x, x, x, rows[:, None].expand(2, 1, -1, 128), dropout_p=0.1)

    x, rows = torch.randn(2, 4, 128, 64, device="cuda").bfloat16(), torch.ones(128, dtype=torch.bool, device="cuda")
    report = fusile.explain(attend, x, rows, options={"eager_random": eager_random})
    assert any(kernel.schedule == "attention" for kernel in report.kernels) != eager_random


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fn", [F.gelu, F.silu, torch.sigmoid])
def test_activations_are_as_accurate_as_eagers_for_every_16_bit_float(fn, dtype):
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    ours, eagers, exact = compiled(lambda x: fn(x))(x), fn(x), fn(x.double())
    assert torch.equal(ours.isnan(), eagers.isnan()) and torch.equal(ours.isinf(), eagers.isinf())
    is_finite = eagers.isfinite()
    our_error, eagers_error = ((each - exact)[is_finite].abs() for each in (ours, eagers))
    # A result that lies almost halfway between two floats may round either way.
    assert (our_error <= eagers_error + 1e-7 + 1e-6 * exact[is_finite].abs()).all()


@pytest.mark.parametrize("width", [10496, 12288, 40000, 131072])
def test_wide_reductions_side_by_side(width):
    def fn(*inputs):
        return [x.var(1) for x in inputs[:2]] + [x.softmax(1) for x in inputs[2:4]] + [x.argmax(1) for x in inputs[4:]]

    inputs = [torch.randn(264, width, device="cuda") for _ in range(6)]
    torch.testing.assert_close(torch.compile(fn, backend="fusile")(*inputs), fn(*inputs), atol=1e-4, rtol=1e-3)


def test_code_is_unloaded_unless_a_cuda_graph_holds_it():
    x = torch.ones(1024, device="cuda")
    captured = torch.compile(lambda x: x * 3 + 17, backend="fusile")
    captured(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = captured(x)
    for _ in range(2):
        assert torch.compile(lambda x: x * 5 + 17, backend="fusile")(x)[0] == 22
        captured = None
        torch.compiler.reset()
        gc.collect()
        fusile.empty_cache()
    graph.replay()
    assert y[0] == 20
