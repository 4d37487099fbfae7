"""Products of a few rows with a large weight, plain or quantised."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusile
from eager import compile_whole
from fusile._backend import Backend, Debug
from products import assert_as_accurate_as_eager, schedules_of
from watched import Watched, library_calls

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "features"), [(1, 1024, 512), (3, 1001, 333), (8, 520, 96), (29, 272, 200)])
def test_plain_weights(rows, depth, features, is_transposed, dtype, device):
    x = torch.randn(rows, depth, dtype=dtype, device=device)
    weight = torch.randn(features * depth + 1, dtype=dtype, device=device)[rows % 2 :][: features * depth]
    weight = weight.view(features, depth).T if is_transposed else weight.view(depth, features)
    options = {"matmul": "generated"}
    actual = compile_whole(lambda x, weight: x @ weight, options=options)(x, weight)
    assert_as_accurate_as_eager(actual, x @ weight, x.double() @ weight.double())
    # With an instruction for bfloat16, the blocked product takes over from fewer rows on.
    has_instruction = device == "cpu" and dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    expected = "matmul" if has_instruction and rows > 16 else "gemv"
    assert schedules_of(lambda x, weight: x @ weight, x, weight, options=options) == [expected]


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


# From bytes [features, groups, 64], scales [features, groups, 1] and a table of 16, to a weight [features, depth].
PROLOGUES = {
    "int8": lambda q, s, _: q.view(torch.int8).to(s.dtype).flatten(1),
    "int8 by group": lambda q, s, _: (q.view(torch.int8).to(s.dtype) * s).flatten(1),
    "zero points": lambda q, s, _: ((q.to(s.dtype) - (s * 90).round()) * s).flatten(1),
    "int4": lambda q, s, _: ((nibbles(q).to(s.dtype) - 8) * s).flatten(1),
    "int4 in halves": lambda q, s, _: (torch.cat([q >> 4, q & 15], -1).to(s.dtype) * s + s).flatten(1),
    "int4 by division": lambda q, s, _: (torch.stack([q % 16, q // 16], -1).flatten(-2) * s).flatten(1),
    "signed int4": lambda q, s, _: (
        torch.stack([q.view(torch.int8) << 4 >> 4, q.view(torch.int8) >> 4], -1).flatten(-2) * s
    ).flatten(1),
    "int2": lambda q, s, _: (torch.stack([q >> k & 3 for k in (0, 2, 4, 6)], -1).flatten(-2) * s).flatten(1),
    "words": lambda q, s, _: (
        (q.view(torch.int32)[..., None] >> torch.arange(0, 32, 4, device=q.device, dtype=torch.int32) & 15).flatten(-2)
        * s
    ).flatten(1),
    "stacked words": lambda q, s, _: (
        torch.stack([q.view(torch.int32) >> 4 * k & 15 for k in range(8)], -1).flatten(-2) * s
    ).flatten(1),
    "table": lambda q, s, table: (table[nibbles(q).long()] * s).flatten(1),
    "float8": lambda q, s, _: ((q & 0xBF).view(torch.float8_e4m3fn).to(s.dtype) * s).flatten(1),
    "across": lambda q, s, _: (nibbles(q) * s).flatten(1).T,
    "words across": lambda q, s, _: (
        (
            (q.view(torch.int32)[..., None] >> torch.arange(0, 32, 4, device=q.device, dtype=torch.int32) & 15).flatten(
                -2
            )
            * s
        )
        .flatten(1)
        .T
    ),
}


@pytest.mark.parametrize(
    ("rows", "dtype", "seed"), [(1, torch.bfloat16, None), (5, torch.float16, 1), (2, torch.float32, 2)]
)
@pytest.mark.parametrize("name", PROLOGUES)
def test_a_weight_is_expanded_as_it_is_read(name, rows, dtype, seed, device):
    parts = (
        torch.randint(256, (600, 7, 64), dtype=torch.uint8, device=device),
        (0.5 + torch.rand(600, 7, 1, device=device)).to(dtype),
        torch.randn(16, dtype=dtype, device=device),
    )
    weight = PROLOGUES[name](*parts)
    x = torch.randn(rows, weight.size(1), dtype=dtype, device=device) / 64

    def fn(x, *parts):
        return F.linear(x, PROLOGUES[name](*parts))

    functions = []
    actual = torch.compile(fn, backend=Watched(functions.append, Debug(seed)), fullgraph=True)(x, *parts)
    assert_as_accurate_as_eager(actual, F.linear(x, weight), F.linear(x.double(), weight.double()))
    assert [step.get("schedule") for step in functions[0].steps] == ["gemv"]


def test_a_code_may_have_only_one_value():
    def fn(x, packed, scale):
        return F.linear(x, ((packed.int() >> 8).float() - 8) * scale)

    arguments = torch.rand(4, 256), torch.randint(256, (256, 256), dtype=torch.uint8), torch.rand(256, 1)
    torch.testing.assert_close(compile_whole(fn)(*arguments), fn(*arguments))


def recurrence(x, weight):
    weight = weight.sigmoid().log()
    for _ in range(6):
        x = (x @ weight).tanh()
    return x


@pytest.mark.parametrize(
    ("fn", "rows"),
    [
        (lambda x, weight: x.view(32, 4, 512) @ weight.sigmoid().expand(32, 512, 512), 128),
        (lambda x, weight: x @ weight.sigmoid().log(), 32),
        (lambda x, weight: x @ (weight[0] * weight[:, :1]).sigmoid(), 8),
        (recurrence, 1),
    ],
)
def test_a_costly_weight_is_stored_if_it_would_be_computed_many_times(fn, rows):
    report = fusile.explain(fn, torch.randn(rows, 512), torch.randn(512, 512), options={"matmul": "generated"})
    assert [kernel.schedule for kernel in report.kernels if "aten.sigmoid.default" in kernel.ops] == ["pointwise"]


def test_a_code_past_the_end_of_a_table_is_an_error_only_where_it_occurs():
    def fn(x, packed, table):
        return F.linear(x, table[nibbles(packed).long()] * 2)

    compiled, x, table = compile_whole(fn), torch.randn(1, 256), torch.randn(12)
    packed = torch.randint(12, (256, 128), dtype=torch.uint8) * 17
    torch.testing.assert_close(compiled(x, packed, table), fn(x, packed, table), atol=1e-4, rtol=1e-4)
    packed[200, 100] = 13
    with pytest.raises(IndexError):
        compiled(x, packed, table)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_infinity_reaches_only_its_own_results(is_transposed, dtype, device):
    x, weight = (torch.rand(size, dtype=dtype, device=device) + 1 for size in ((3, 1001), (1001, 301)))
    weight = weight.T.contiguous().T if is_transposed else weight
    x[2, -1] = weight[-1, -1] = weight[0, 5] = torch.inf
    torch.testing.assert_close(compile_whole(lambda x, weight: x @ weight)(x, weight), x @ weight)


class Int8Linear(nn.Module):
    def __init__(self, depth, features):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (features, depth), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(features) / 1000)

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class GatedBlock(nn.Module):
    def __init__(self, norm, linear):
        super().__init__()
        self.norm, self.gate, self.up, self.down = norm(512), linear(512, 1040), linear(512, 1040), linear(1040, 512)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize(
    ("norm", "linear", "rows", "dtype"),
    [(nn.RMSNorm, Int8Linear, 1, torch.bfloat16), (nn.LayerNorm, nn.Linear, 3, torch.float32)],
)
def test_a_gated_block_is_two_kernels(norm, linear, rows, dtype, seed, device):
    model, x = GatedBlock(norm, linear).to(device, dtype), torch.randn(rows, 512, dtype=dtype, device=device)
    tolerance = {"atol": 0.05, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(torch.compile(model, backend=Backend(Debug(seed)))(x), model(x), **tolerance)
    if seed is None:
        assert schedules_of(model, x) == ["gemv", "gemv"]


def test_each_block_of_a_residual_stream_is_two_kernels(device):
    blocks = [GatedBlock(nn.RMSNorm, nn.Linear) for _ in range(6)]
    model = nn.Sequential(*blocks, nn.RMSNorm(512), nn.Linear(512, 1000)).to(device, torch.bfloat16)
    assert schedules_of(model, torch.randn(1, 512, device=device).bfloat16()) == ["gemv"] * 13


def test_products_of_one_operand_share_a_launch_whatever_their_widths(device):
    norm, layers = nn.RMSNorm(1024).to(device), [nn.Linear(1024, n).to(device) for n in (1024, 256, 256)]

    def fn(x):
        h = norm(x)
        return [layer(h) for layer in layers]

    x = torch.randn(2, 1024, device=device)
    torch.testing.assert_close(compile_whole(fn)(x), fn(x))
    assert schedules_of(fn, x) == ["gemv"]


@pytest.mark.parametrize("name", PROLOGUES)
def test_freezing_keeps_no_expanded_weight(name, device):
    codes = torch.randint(256, (600, 7, 64), dtype=torch.uint8, device=device)
    parts = codes, torch.rand(600, 7, 1, device=device).bfloat16(), torch.randn(16, device=device).bfloat16()
    parts = nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in parts)
    x = torch.randn(1, PROLOGUES[name](*parts).size(1), device=device).bfloat16()
    (kernel,) = fusile.explain(lambda x: F.linear(x, PROLOGUES[name](*parts)), x, options={"freeze": True}).kernels
    assert kernel.bytes < 1.1 * codes.nbytes


def test_freezing_keeps_int8_weights_with_a_scale_for_each_row(device):
    layer = Int8Linear(448, 600).to(device, torch.bfloat16)
    x = torch.randn(1, 448, device=device).bfloat16()
    (kernel,) = fusile.explain(layer, x, options={"freeze": True}).kernels
    assert kernel.bytes < 1.1 * layer.weight.nbytes


def test_a_symbolic_number_of_rows_is_compiled_again_only_past_a_limit(device):
    model, functions = GatedBlock(nn.RMSNorm, nn.Linear).to(device), []
    compiled = torch.compile(model, backend=Watched(functions.append), dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, count in [(4, 1), (2, 1), (13, 2), (32, 3), (33, 4), (200, 4), (7, 4), (17, 4)]:
            x = torch.randn(rows, 512, device=device)
            torch.testing.assert_close(compiled(x), model(x))
            assert len(functions) == count
    assert library_calls(functions[0]) == []


def test_a_few_rows_get_their_own_kernels_after_many(device):
    model, functions = GatedBlock(nn.RMSNorm, nn.Linear).to(device), []
    compiled = torch.compile(model, backend=Watched(functions.append), dynamic=True)
    for rows, count in [(200, 1), (40, 1), (32, 2), (3, 3)]:
        x = torch.randn(rows, 512, device=device)
        torch.testing.assert_close(compiled(x), model(x))
        assert len(functions) == count
    assert "gemv" in [step.get("schedule") for step in functions[2].steps]


@pytest.mark.parametrize("rows_of", [lambda x: x, lambda x: x[1:, 0]], ids=["a product of sizes", "a size less one"])
def test_any_expression_of_few_rows_reads_a_symbolic_weight_as_it_lies(rows_of, device):
    def fn(x, weight, scale):
        return F.linear(rows_of(x), weight.to(x.dtype) * scale[:, None])

    weight, scale = torch.randint(-9, 9, (512, 640), dtype=torch.int8, device=device), torch.rand(512, device=device)
    functions = []
    compiled = torch.compile(fn, backend=Watched(functions.append), dynamic=True)
    for batch, length, count in [(3, 2, 1), (4, 3, 1), (40, 3, 2)]:
        x = torch.randn(batch, length, 640, device=device)
        torch.testing.assert_close(compiled(x, weight, scale), fn(x, weight, scale), atol=1e-3, rtol=1e-4)
        assert len(functions) == count
    assert [step.get("schedule") for step in functions[0].steps] == ["gemv"]


def test_a_weight_is_read_before_it_is_overwritten(device):
    def fn(x, cache, new):
        weight = cache.float() * 2
        before = x @ weight.T
        cache[3] = new
        return before, x @ weight.T + x @ cache.float().T

    x, new = torch.randn(2, 512, device=device), torch.randn(512, device=device).half()
    caches = [torch.randn(600, 512, device=device).half()]
    caches.append(caches[0].clone())
    torch.testing.assert_close(compile_whole(fn)(x, caches[0], new), fn(x, caches[1], new), atol=1e-3, rtol=1e-4)
    assert torch.equal(*caches)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_long_chain_waits_for_each_result(mode, device):
    """Small integers stay exact, and buffers are reused along the way."""
    order = [torch.eye(1024, device=device)[torch.randperm(1024)].half() for _ in range(3)]

    def fn(x):
        for step in range(24):
            x = F.linear(x, order[step % 3]) + 1
        return x

    compiled = torch.compile(fn, backend="fusile", mode=mode)
    for _ in range(20):
        x = torch.randint(1000, (4, 1024), device=device).half()
        assert torch.equal(compiled(x), fn(x))
