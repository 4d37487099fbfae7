"""Generated matrix products on the CPU. Their factors are small integers, so any order of summing is exact."""

import itertools
import json
import random

import pytest
import torch
import torch.nn.functional as F

import fusile
from eager import assert_like_eager, compile_whole
from fusile._backend import Debug
from products import assert_as_accurate_as_eager, integers, laid_out, schedules_of
from watched import Watched, library_calls

GENERATED = {"matmul": "generated"}


def products(a, b, bias, image, kernel):
    return (
        torch.addmm(bias, a[0], b[0]).relu(),
        (a @ b).transpose(1, 2).contiguous() * 2,
        torch.baddbmm(bias, a, b, beta=2, alpha=-3),
        a[0] @ a[0].T,
        F.conv2d(image, kernel, bias),
        F.conv2d(image, kernel, stride=(2, 3)) + 1,
    )


def arguments_for(dice, least=1):
    batch, (m, k, n) = dice.choice([2, 3]), (dice.choice([least, 5, 7, 16, 33, 50, 97]) for _ in range(3))
    shapes = [(batch, m, k), (batch, k, n), (n,), (batch, k, dice.choice([4, 9]), 11), (n, k, 1, 1)]
    return [integers(*shape) for shape in shapes]


@pytest.mark.parametrize("seed", range(12))
def test_any_schedule_gives_the_exact_product(seed):
    dice = random.Random(seed)
    *matrices, image, kernel = arguments_for(dice)
    image = image.contiguous(memory_format=dice.choice([torch.contiguous_format, torch.channels_last]))
    graphs = []
    backend = Watched(graphs.append, Debug(seed if seed % 3 else None, "matmul"))
    compiled = torch.compile(products, backend=backend, options=GENERATED)
    assert_like_eager(products, *(laid_out(each, dice) for each in matrices), image, kernel, compiled=compiled)
    assert library_calls(graphs[0]) == []


def test_an_infinite_scale_gives_eagers_nans():
    assert_like_eager(lambda c, a, b: torch.addmm(c, a, b, alpha=torch.inf), *(integers(40, 40) for _ in range(3)))


def test_one_kernel_serves_all_sizes():
    compiled = compile_whole(lambda x, w, b: F.linear(x, w, b).relu() @ w, dynamic=True, options=GENERATED)
    for m, k, n in [(70, 500, 100), *itertools.product([2, 131], [3, 900], [5, 301])]:
        x, w, b = integers(m, k), integers(n, k), integers(n)
        assert torch.equal(compiled(x, w, b), F.linear(x, w, b).relu() @ w)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", [None, *range(4)])
def test_any_count_of_rows_is_shared_out_among_the_blocks(seed, dtype):
    def fn(x, weight, filters):
        return x @ weight.T, F.conv2d(x.unflatten(1, (2, 2, 16)).permute(0, 3, 1, 2), filters, padding=1)

    compiled = torch.compile(fn, backend=Watched(lambda function: None, Debug(seed)), options=GENERATED)
    weight, filters = integers(70, 64).to(dtype), integers(24, 16, 3, 3).to(dtype)
    for rows in (300, 33, 97, 145, 192, 289, 1001):
        x = integers(rows, 64).to(dtype)
        torch._dynamo.mark_dynamic(x, 0)
        exact = fn(x.double(), weight.double(), filters.double())
        assert all(map(torch.equal, compiled(x, weight, filters), (each.to(dtype) for each in exact)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", [None, *range(3)])
def test_a_symbolic_count_of_columns_may_leave_a_panel_of_any_width(seed, dtype):
    def fn(x, weight):
        return weight @ x, x.T @ weight.T

    compiled = torch.compile(fn, backend=Watched(lambda function: None, Debug(seed)), options=GENERATED)
    weight = integers(200, 48).to(dtype)
    for columns in (131, *range(33, 131, 6), 144, 160, 176, 192, 333):
        x = integers(48, columns).to(dtype)
        torch._dynamo.mark_dynamic(x, 1)
        exact = fn(x.double(), weight.double())
        assert all(map(torch.equal, compiled(x, weight), (each.to(dtype) for each in exact)))


@pytest.mark.parametrize(("rows", "schedules"), [(1, ["gemv"]), (40, ["pointwise", "matmul"])])
def test_the_bias_activation_and_residual_share_its_kernel(rows, schedules):
    def layer(x, weight, bias):
        return x + F.gelu(F.linear(x * 2, weight, bias))

    report = fusile.explain(layer, integers(rows, 256), integers(256, 256), integers(256), options=GENERATED)
    assert [kernel.schedule for kernel in report.kernels] == schedules
    assert report.fallbacks == []


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_products_of_one_factor_share_a_kernel(dtype, seed):
    def gate(x, first, second):
        return F.linear(x, first).relu() * F.linear(x, second)

    arguments = [integers(*shape).to(dtype) / 4 for shape in [(70, 300), (130, 300), (130, 300)]]
    graphs = []
    compiled = torch.compile(gate, backend=Watched(graphs.append, Debug(seed, "matmul")), options=GENERATED)
    assert_like_eager(gate, *arguments, compiled=compiled)
    assert [step["schedule"] for step in graphs[0].steps] == ["matmul"]


@pytest.mark.parametrize("seed", [None, 1, 2, 3, 4, 5])
@pytest.mark.parametrize(
    "total",
    [lambda p: p.amin(-1), lambda p: p.abs().sum(-2), lambda p: (p > 3).sum(-1), lambda p: (p > 90).any(-2)],
    ids=["least of a row", "sum of a column", "count", "any"],
)
def test_a_product_is_not_stored_for_its_totals(total, seed):
    def fn(x, y):
        return total(x @ y - y[..., 0, None, :])

    x, y = integers(170, 101, 9), integers(170, 9, 107)
    x[1, 100, 8] = torch.nan
    graphs = []
    compiled = torch.compile(fn, backend=Watched(graphs.append, Debug(seed, "matmul")), options=GENERATED)
    assert_like_eager(fn, x, y, compiled=compiled)
    assert [step["schedule"] for step in graphs[0].steps] == ["matmul"]


@pytest.mark.parametrize("dim", [0, 1])
def test_a_fused_total_is_right_at_sizes_that_would_not_have_been_fused(dim):
    def fn(x, y):
        return (x @ y).amax(dim)

    compiled = compile_whole(fn, dynamic=True)
    for rows, columns in [(5000, 4500), (301, 77), (40, 5), (3, 4000), (2, 2)]:
        x, y = integers(rows, 24), integers(24, columns)
        assert torch.equal(compiled(x, y), fn(x, y))


def test_a_long_total_of_a_product_is_as_accurate_as_eagers():
    def fn(x, y):
        return (x @ y).sum(0)

    x, y = torch.rand(4000, 40), torch.rand(40, 17_000)
    assert_as_accurate_as_eager(compile_whole(fn)(x, y), fn(x, y), x.double().sum(0) @ y.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_rows_expand_a_quantised_weight_a_block_at_a_time(dtype):
    def fn(x, packed, scale):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        return F.linear(x, ((codes.to(x.dtype) - 8) * scale).flatten(1))

    packed, scale = torch.randint(256, (200, 3, 64), dtype=torch.uint8), (integers(200, 3, 1) / 4).to(dtype)
    x = integers(90, 384).to(dtype)
    assert_like_eager(fn, x, packed, scale, compiled=compile_whole(fn, options=GENERATED))
    assert schedules_of(fn, x, packed, scale, options=GENERATED) == ["matmul"]


@pytest.mark.parametrize(("depth", "features"), [(70, 9), (128, 64), (71, 100), (64, 200)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_weight_is_packed_again_when_it_changes(dtype, depth, features):
    layer, x = torch.nn.Linear(depth, features).to(dtype), integers(50, depth).to(dtype)
    compiled = compile_whole(layer, options={**GENERATED, "freeze": True})
    with torch.no_grad():
        for _ in range(2):
            layer.weight.copy_(integers(features, depth))
            layer.bias.copy_(integers(features))
            assert torch.equal(compiled(x), layer(x))


def test_a_long_sum_is_about_as_accurate_as_atens():
    x, y = torch.rand(40, 20_000), torch.rand(20_000, 40)
    ours, atens = (
        (fn(x, y) - x.double() @ y.double()).abs().max()
        for fn in (compile_whole(torch.mm, options=GENERATED), torch.mm)
    )
    assert ours <= 2 * atens


def test_a_weight_may_change_between_calls():
    compiled, x, weight = compile_whole(F.linear, options=GENERATED), integers(20, 64), integers(100, 64)
    for _ in range(2):
        assert torch.equal(compiled(x, weight.add_(1)), F.linear(x, weight))


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    def fn(bias, x, y):
        return torch.addmm(bias, x, y, beta=0), torch.addmm(y[1], x, y, alpha=0)

    x, y = integers(7, 19), integers(19, 21)
    x[6, 18], y[0, 20] = torch.nan, torch.inf
    assert_like_eager(fn, torch.full([21], torch.nan), x, y, compiled=compile_whole(fn, options=GENERATED))


def test_a_product_may_overwrite_its_factor():
    def fn(x, weight):
        return x.copy_(x @ weight)

    assert_like_eager(fn, integers(100, 400), integers(400, 400), compiled=compile_whole(fn, options=GENERATED))


def test_aten_can_be_asked_for():
    report = fusile.explain(torch.mm, integers(64, 64), integers(64, 64), options={"matmul": "aten"})
    assert report.fallbacks == ["aten.mm.default"]
    with pytest.raises(ValueError, match="'matmul' must be one of 'auto', 'generated', 'aten', not 'fast'"):
        fusile.explain(torch.mm, options={"matmul": "fast"})


def test_tuning_times_both_and_a_file_can_choose_either(tmp_path, monkeypatch):
    def layers(x, weight, image, kernel):
        return F.linear(F.linear(x, weight).relu(), weight).t(), F.conv2d(image, kernel) + 1

    monkeypatch.setenv("FUSILE_CACHE_MB", "0")
    args = integers(64, 64), integers(64, 64), integers(2, 48, 8, 8), integers(32, 48, 1, 1)
    path, log = tmp_path / "tuning.json", tmp_path / "log"
    options = {"tuning_file": path, "tuning_log": log}
    assert_like_eager(layers, *args, compiled=compile_whole(layers, options=options))
    records = [json.loads(line) for line in log.read_text().splitlines()]
    contests = [record for record in records if record["challenger"]["choice"] in ("generated", "aten")]
    assert len(contests) == 2
    assert all(record[side]["measured_seconds"] > 0 for record in contests for side in ("incumbent", "challenger"))

    document = json.loads(path.read_text())
    for choice, fallbacks in (("generated", 0), ("aten", 3)):
        decisions = [{"id": record["id"], "subject": record["subject"], "choice": choice} for record in contests]
        document["graphs"][0]["decisions"] = decisions
        path.write_text(json.dumps(document))
        torch.compiler.reset()
        assert_like_eager(layers, *args, compiled=compile_whole(layers, options=options))
        assert len(fusile.explain(layers, *args, options=options).fallbacks) == fallbacks
