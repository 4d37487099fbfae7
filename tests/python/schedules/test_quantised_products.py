"""PyTorch's own operators for products of quantised matrices."""

import pytest
import torch

import fusile
from eager import compile_whole
from products import assert_as_accurate_as_eager, schedules_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GENERATED = {"matmul": "generated"}
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorchs_int8_product_is_generated(dtype, device):
    def fn(x, weight, scales):
        return torch._weight_int8pack_mm(x, weight, scales)

    weight = torch.randint(-128, 128, (640, 512), dtype=torch.int8, device=device)
    x, scales = torch.randn(40, 512, dtype=dtype, device=device), (torch.rand(640, device=device) / 100).to(dtype)
    few = x[:3], weight, scales
    assert_as_accurate_as_eager(compile_whole(fn)(*few), fn(*few), few[0].double() @ weight.double().T * scales)
    assert schedules_of(fn, *few) == ["gemv"]
    report = fusile.explain(fn, *few, options={"matmul": "aten"})
    assert (report.kernels, report.fallbacks) == ([], ["aten._weight_int8pack_mm.default"])

    many = x, weight, scales
    assert_as_accurate_as_eager(compile_whole(fn)(*many), fn(*many), x.double() @ weight.double().T * scales)
    kernels = fusile.explain(fn, *many, options=GENERATED).kernels
    assert [kernel.schedule for kernel in kernels] == (["matmul"] if device == "cpu" else [])


def int4_weight(features, depth, group, dtype, device):
    """The codes, their scales and zero points, and the weight that they stand for."""
    codes = torch.randint(16, (features, depth), dtype=torch.int32, device=device)
    numbers = torch.randn(depth // group, features, 2, dtype=dtype, device=device)
    scales, zeros = numbers.double().repeat_interleave(group, 0).unbind(2)
    return codes, numbers, (codes.T - 8) * scales + zeros


@pytest.mark.parametrize(
    ("rows", "group", "dtype"), [(1, 32, torch.bfloat16), (3, 128, torch.float32), (9, 256, torch.float16)]
)
@pytest.mark.parametrize("features", [320, 336])
def test_int4_weights_as_the_cpu_packs_them(features, rows, group, dtype):
    def fn(x, packed, numbers):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, group, numbers)

    codes, numbers, weight = int4_weight(features, 768, group, dtype, "cpu")
    x = torch.randn(rows, 768, dtype=dtype)
    arguments = x, torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1), numbers
    actual = compile_whole(fn, options=GENERATED)(*arguments)
    assert_as_accurate_as_eager(actual, fn(*arguments), x.double() @ weight)
    kernels = fusile.explain(fn, *arguments, options=GENERATED).kernels
    assert [kernel.schedule for kernel in kernels] == (["gemv"] if features % 64 == 0 else [])


@on_gpu
@pytest.mark.parametrize(("rows", "group", "tiles"), [(1, 128, 8), (5, 32, 8), (16, 256, 4), (2, 64, 2)])
def test_int4_weights_as_a_gpu_packs_them(rows, group, tiles):
    def fn(x, packed, numbers):
        return torch._weight_int4pack_mm(x, packed, group, numbers)

    codes, numbers, weight = int4_weight(520, 2048, group, torch.bfloat16, "cuda")
    x = torch.randn(rows, 2048, dtype=torch.bfloat16, device="cuda")
    arguments = x, torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte(), tiles), numbers
    actual = compile_whole(fn, options=GENERATED)(*arguments)
    assert_as_accurate_as_eager(actual, fn(*arguments), x.double() @ weight)
    torch.testing.assert_close(actual, (x.double() @ weight.bfloat16().double()).bfloat16(), atol=1e-2, rtol=1e-2)
    assert schedules_of(fn, *arguments, options=GENERATED) == ["gemv"]


def int_mm(x, weight):
    return torch._int_mm(x, weight)


def test_a_product_of_one_row_of_bytes_is_exact():
    x, weight = (torch.randint(-128, 128, size, dtype=torch.int8) for size in ((1, 1001), (300, 1001)))
    for right in (weight.T, weight.T.contiguous()):
        assert torch.equal(compile_whole(int_mm)(x, right), int_mm(x, right))
        assert schedules_of(int_mm, x, right) == ["gemv"]


def test_a_product_of_bytes_over_a_sliding_window_is_exact():
    def fn(x, weight):
        windows = x.unfold(0, 40, 1)
        return torch._int_mm(weight, windows.T.contiguous()), torch._int_mm(windows.contiguous(), weight.T.contiguous())

    x, weight = (torch.randint(-128, 128, size, dtype=torch.int8) for size in ((3000,), (1, 40)))
    torch.testing.assert_close(compile_whole(fn, options=GENERATED)(x, weight), fn(x, weight), atol=0, rtol=0)


def test_several_rows_of_bytes_are_generated_on_request(device):
    x, weight = (torch.randint(-128, 128, (size, 1024), dtype=torch.int8, device=device) for size in (20, 304))
    assert torch.equal(compile_whole(int_mm, options=GENERATED)(x, weight.T), int_mm(x, weight.T))
    assert schedules_of(int_mm, x, weight.T, options=GENERATED) == ["gemv"]
    assert fusile.explain(int_mm, x, weight.T).fallbacks == ["aten._int_mm.default"]


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("sizes", [(64, 256, 128), (101, 333, 70)])
def test_many_rows_are_quantised_multiplied_and_scaled_in_two_kernels(sizes, is_frozen):
    rows, depth, features = sizes
    weight = torch.nn.Parameter(torch.randint(-128, 128, (features, depth), dtype=torch.int8), requires_grad=False)

    def fn(x):
        return torch._int_mm((x * 50).round().clamp(-128, 127).to(torch.int8), weight.T) * 0.5

    x, options = torch.randn(rows, depth), {"freeze": is_frozen}
    assert torch.equal(compile_whole(fn, options=options)(x), fn(x))
    assert schedules_of(fn, x, options=options) == ["pointwise", "matmul"]


def check_float8_product(scales, bias, dtype):
    def fn(x, weight, scales, bias):
        return torch._scaled_mm(x, weight.T, *scales, bias=bias, out_dtype=dtype)

    x, weight = (torch.randn(size, 512, device=scales[0].device).to(torch.float8_e4m3fn) for size in (4, 256))
    arguments = x, weight, scales, bias
    exact = x.double() @ weight.double().T * scales[0] * scales[1] + (0 if bias is None else bias)
    assert_as_accurate_as_eager(compile_whole(fn, options=GENERATED)(*arguments), fn(*arguments), exact)
    assert schedules_of(fn, *arguments, options=GENERATED) == ["gemv"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_float8_product_is_scaled_before_its_bias(dtype, device):
    # cuBLAS adds no bias to float32.
    bias = torch.randn(256, dtype=dtype, device=device) if device == "cpu" or dtype != torch.float32 else None
    check_float8_product([torch.tensor(scale, device=device) for scale in (0.3, 0.7)], bias, dtype)


@on_gpu
def test_a_float8_product_has_scales_for_rows_and_features():
    scales = [torch.rand(size, device="cuda") for size in ((4, 1), (1, 256))]
    check_float8_product(scales, torch.randn(256, dtype=torch.bfloat16, device="cuda"), torch.bfloat16)


def test_many_layers_unpack_their_codes_as_one_layer_does(device):
    def layers(x, weights):
        for packed in weights:
            codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
            x = x @ ((codes.to(x.dtype) - 8) / 64).T
        return x

    x = torch.randn(1, 1024, dtype=torch.bfloat16, device=device)
    weights = torch.randint(256, (20, 1024, 512), dtype=torch.uint8, device=device).unbind()
    assert schedules_of(layers, x, weights) == ["gemv"] * 20
