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
from watched import Watched, library_calls

GENERATED = {"matmul": "generated"}


def integers(*shape):
    return torch.randint(-4, 5, shape).float()


def laid_out(tensor, dice):
    """With its dimensions in any order, and perhaps gaps between its rows."""
    order = dice.sample(range(tensor.dim()), tensor.dim())
    padded = torch.empty_permuted([size + dice.choice([0, 0, 3]) for size in tensor.shape], order)
    return padded[tuple(map(slice, tensor.shape))].copy_(tensor)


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


def test_one_kernel_serves_all_sizes():
    compiled = compile_whole(lambda x, w, b: F.linear(x, w, b).relu() @ w, dynamic=True, options=GENERATED)
    for m, k, n in [(70, 500, 100), *itertools.product([2, 131], [3, 900], [5, 301])]:
        x, w, b = integers(m, k), integers(n, k), integers(n)
        assert torch.equal(compiled(x, w, b), F.linear(x, w, b).relu() @ w)


@pytest.mark.parametrize(("rows", "schedules"), [(1, ["gemv"]), (40, ["pointwise", "matmul"])])
def test_the_bias_activation_and_residual_share_its_kernel(rows, schedules):
    def layer(x, weight, bias):
        return x + F.gelu(F.linear(x * 2, weight, bias))

    report = fusile.explain(layer, integers(rows, 256), integers(256, 256), integers(256), options=GENERATED)
    assert [kernel.schedule for kernel in report.kernels] == schedules
    assert report.fallbacks == []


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
