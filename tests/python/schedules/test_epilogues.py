"""On a GPU, a product is generated where its epilogue spares more than the library's higher rate."""

import random

import pytest
import torch
import torch.nn.functional as F

import fusile
from eager import compile_whole
from fusile._backend import Backend, Debug
from products import assert_as_accurate_as_eager, integers, laid_out

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GENERATED = {"matmul": "generated"}


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def check(fn, *arguments, **keywords):
    """Gives how many products were generated, and how many called."""
    exact = fn(*(each.double() for each in arguments))
    assert_as_accurate_as_eager(compile_whole(fn, **keywords)(*arguments), fn(*arguments), exact)
    report = fusile.explain(fn, *arguments, **keywords)
    return sum(kernel.schedule.startswith("matmul") for kernel in report.kernels), len(report.fallbacks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_activation_is_fused_into_the_first_layer_and_the_second_is_called(dtype):
    def mlp(x, up, bias, down):
        return F.layer_norm(x + F.linear(F.gelu(F.linear(x, up, bias)), down), [96])

    shapes = [(50000, 96), (384, 96), (384,), (96, 384)]
    assert check(mlp, *(normal(*shape, dtype=dtype, scale=0.2) for shape in shapes)) == (1, 1)


def test_gate_and_up_share_a_kernel():
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    assert check(gated, normal(4100, 512), normal(1400, 512, scale=0.05), normal(1400, 512, scale=0.05)) == (1, 0)


def test_of_two_products_that_are_added_the_shallower_is_generated():
    def adapted(x, base, low, adapter):
        return F.linear(low, adapter) * 2 + F.linear(x, base)

    assert check(adapted, normal(8192, 1024), normal(1024, 1024), normal(8192, 16), normal(1024, 16)) == (1, 1)


def test_a_plain_product_and_a_deep_one_are_called():
    assert check(lambda x, w: x @ w, normal(4096, 256), normal(256, 4096)) == (0, 1)
    assert check(lambda x, w: (x @ w).relu(), normal(2048, 8192), normal(8192, 2048)) == (0, 1)


def is_persistent(fn, *arguments, **keywords):
    (kernel,) = fusile.explain(fn, *arguments, **keywords).kernels
    return "start_box_copy" in kernel.source


on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)
EPILOGUES = {
    "bias": lambda x, w, bias, other: F.gelu(F.linear(x, w, bias)),
    "residual": lambda x, w, bias, other: F.linear(x, w) * bias + other,
    "two loads": lambda x, w, bias, other: (y := F.linear(x, w)) * other + y.sigmoid() * other.flip(0),
    "gated": lambda x, w, bias, other: F.silu(F.linear(x, w[:1016])) * F.linear(x, w[1016:2032]),
}


@on_hopper
@pytest.mark.parametrize("transposed", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("name", EPILOGUES)
def test_a_large_product_runs_its_epilogue_during_the_next_tile(name, transposed):
    factors = [normal(8136, 520), normal(2040, 520, scale=0.05)]
    factors = [each.t().contiguous().t() if side in transposed else each for side, each in enumerate(factors)]
    arguments = (*factors, normal(2040), normal(8136, 2040))
    assert check(EPILOGUES[name], *arguments, options=GENERATED) == (1, 0)
    assert is_persistent(EPILOGUES[name], *arguments, options=GENERATED)


@on_hopper
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.flatten()[: 8191 * 8 + 512].unfold(0, 512, 8).view(1, 8192, 512),
        lambda x: x.view(1024, 8, 512).transpose(0, 1),
        lambda x: x.view(2, 4096, 512)[:, 8:, 64:],
    ],
    ids=["overlapping", "batch within", "sliced"],
)
def test_a_persistent_product_reads_a_view_as_it_lies(view):
    def fn(x, w):
        return torch.bmm(x, w).relu()

    x = view(torch.randint(-3, 4, (8192, 512), device="cuda").bfloat16())
    w = torch.randint(-3, 4, (x.size(0), x.size(2), 2048), device="cuda").bfloat16()
    assert torch.equal(compile_whole(fn, options=GENERATED)(x, w), fn(x, w))
    assert is_persistent(fn, x, w, options=GENERATED)


@on_hopper
def test_a_deep_product_is_called_where_its_epilogue_could_not_overlap():
    arguments = normal(8192, 4096), normal(4096, 4096, scale=0.02), normal(8192, 4096)
    assert check(lambda x, w, r: torch.addmm(r, x, w).relu(), *arguments) == (0, 1)
    assert check(lambda x, w, r: (x @ w).sin() + r, *arguments) == (0, 1)


@on_hopper
def test_a_persistent_product_is_exact_at_other_sizes_and_in_cuda_graphs():
    def fn(x, w, other):
        return (x @ w).relu() + other

    compiled = compile_whole(fn, dynamic=True, options={**GENERATED, "cuda_graphs": True})
    for batch, rows, depth, columns in [(4, 2048, 512, 2048), (3, 130, 72, 264), (2, 5, 1032, 8), (5, 4099, 384, 520)]:
        shapes = [(batch, rows, depth), (batch, depth, columns), (batch, rows, columns)]
        for _ in range(4):
            arguments = [torch.randint(-3, 4, shape, device="cuda").bfloat16() for shape in shapes]
            assert torch.equal(compiled(*arguments), fn(*arguments))


def test_a_product_that_is_only_totalled_is_never_stored():
    def nearest(points, centres):
        return (centres.square().sum(1) - 2 * (points @ centres.T)).amin(1)

    arguments = normal(70001, 64), normal(2056, 64)
    assert check(nearest, *arguments) == (1, 0)
    compiled = compile_whole(nearest)
    compiled(*arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(*arguments)
    assert torch.cuda.max_memory_allocated() - before < 2**20


@pytest.mark.parametrize("channels", [3, 64])
def test_convolutions_take_and_give_the_callers_layout(channels):
    def block(x, first, second, third):
        y = F.conv2d(F.conv2d(x, first, padding=1).relu(), second).relu()
        return F.conv2d(y, third).relu()

    filters = normal(64, channels, 3, 3, scale=0.1), normal(32, 64, 1, 1, scale=0.1), normal(128, 32, 1, 1, scale=0.1)
    assert check(block, normal(16, channels, 56, 56), *filters) == (3, 0)


def test_float32_is_rounded_to_tf32_only_while_that_is_allowed():
    def fn(x, w):
        return (x @ w).relu()

    torch.set_float32_matmul_precision("high")
    x, w = normal(40000, 32, dtype=torch.float32), normal(32, 256, dtype=torch.float32)
    assert check(fn, x, w) == (1, 0)
    compiled, exact = compile_whole(fn, options=GENERATED), fn(x.double(), w.double())
    assert 1e-5 < torch.dist(compiled(x, w).double(), exact) / exact.norm() < 1e-3
    torch.set_float32_matmul_precision("highest")
    assert torch.dist(compiled(x, w).double(), exact) / exact.norm() < 1e-6


def test_a_weight_is_expanded_as_it_is_copied():
    def fn(x, codes, scales):
        return F.linear(x, (codes.to(x.dtype).unflatten(1, (-1, 32)) * scales).flatten(1)).relu()

    x, codes, scales = (integers(*shape).cuda() for shape in [(300, 128), (200, 128), (200, 4, 1)])
    arguments = x.bfloat16(), codes.to(torch.int8), scales.bfloat16()
    assert len(fusile.explain(fn, *arguments, options=GENERATED).kernels) == 1
    assert torch.equal(compile_whole(fn, options=GENERATED)(*arguments), fn(*arguments))


@pytest.mark.parametrize(("rows", "is_called"), [(128, False), (4096, True)])
def test_an_int8_weight_is_expanded_in_memory_only_for_many_rows(rows, is_called):
    def fn(x, codes, scales):
        return F.linear(x, codes.to(x.dtype)) * scales

    codes = torch.randint(-127, 128, (14336, 4096), dtype=torch.int8, device="cuda")
    assert bool(fusile.explain(fn, normal(rows, 4096), codes, normal(14336)).fallbacks) == is_called


@pytest.mark.parametrize("seed", range(12))
def test_any_tiled_schedule_gives_the_exact_result(seed):
    """The factors are small integers, so any order of summing is exact."""
    dice = random.Random(seed)
    m, k, n = (dice.choice([40, 64, 77, 136, 200]) for _ in range(3))
    channels, taps, stride = dice.choice([3, 8, 24]), dice.choice([1, 2, 3]), dice.choice([1, 2])

    def fn(a, b, residual, image, filters):
        return (
            (a @ b).relu() + residual,
            (b.mT @ a.mT).float().amax(totalled),
            F.conv2d(image, filters, stride=stride, padding=taps // 2).abs(),
        )

    totalled, dtype = dice.choice([1, 2]), dice.choice([torch.bfloat16, torch.float16])
    shapes = [(2, m, k), (2, k, n), (2, m, n), (3, channels, 9, 16), (n, channels, taps, taps)]
    tensors = [integers(*shape) for shape in shapes]
    arguments = [(laid_out(each, dice) if seed % 2 else each).to("cuda", dtype) for each in tensors]
    backend = Backend(Debug(schedule_seed=seed))
    actual = torch.compile(fn, backend=backend, options=GENERATED, dynamic=seed % 3 == 0)(*arguments)
    torch.testing.assert_close(actual, fn(*arguments), rtol=0, atol=0, check_stride=True)
