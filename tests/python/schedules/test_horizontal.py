"""Independent kernels in one launch: the pieces of a cat, look-alikes, and small strangers."""

import pytest
import torch
import torch.nn.functional as F

import fusile
from against_eager import assert_close, assert_identical, random, tensors_in
from fusile._backend import Backend, Debug


def explain(function, *args, assertion=assert_identical, **compile_kwargs):
    """The report, once the results have matched eager's."""
    results = []
    report = fusile.explain(lambda *args: results.append(function(*args)), *args, fullgraph=True, **compile_kwargs)
    for actual, expected in zip(tensors_in(results[0]), tensors_in(function(*args)), strict=True):
        assertion(actual, expected)
        assert actual.stride() == expected.stride()
    return report


def schedules(report):
    return [kernel.schedule for kernel in report.kernels]


def slices(x, count):
    return torch.cat([x[:, i * 37 % 400 : i * 37 % 400 + 1 + i % 32] for i in range(count)], dim=1)


def medley(x, words, ids):
    rows = x.shape[0]
    pieces = [x[:, :5], x[:, 7:7], x[:, ::3].half(), x[:, 3:40].sin() > 0, x[:, :1].expand(rows, 9), x.flip(1)]
    pieces += [words[ids], words[:, :4][ids.flip(0)], x.new_ones(rows, 2), x.t().contiguous().t() * 2]
    pieces += [torch.cat([x[:, :2], torch.stack([x[:, 5], -x[:, 6]], dim=1)], dim=1)]
    return torch.cat(pieces, dim=1)


def medley_arguments(rows, device):
    return random(rows, 50, device=device), random(30, 16, device=device), torch.arange(rows, device=device) % 30


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_cat_of_inputs_is_one_launch(dim, dtype, device):
    parts = [random(300, 8 * (i % 9) + dim * (i % 2), dtype=dtype, device=device) for i in range(60)]
    parts = parts if dim == 1 else [part.t().contiguous() for part in parts]
    report = explain(lambda *parts: torch.cat(parts, dim), *parts)
    assert (schedules(report), report.fallbacks) == (["horizontal"], [])


def test_any_pieces_are_one_launch(device):
    report = explain(medley, *medley_arguments(100, device), assertion=assert_close)
    assert (schedules(report), report.fallbacks) == (["horizontal"], [])


def test_dynamic_rows_are_one_launch(device):
    x = random(70, 500, device=device)
    assert schedules(explain(lambda x: slices(x, 40), x, dynamic=True)) == ["horizontal"]
    compiled = torch.compile(lambda x: slices(x, 40), backend="fusile", dynamic=True)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 33, 1025):
            x = random(rows, 500, device=device)
            assert_identical(compiled(x), slices(x, 40))


@pytest.mark.parametrize("seed", range(6))
def test_any_schedule_of_a_bundle_is_right(seed, device):
    def function(x, words, ids):
        return medley(x, words, ids), slices(torch.cat([x] * 9, 1), 20), *(x[: 3 + i] * (i / 7) for i in range(9))

    compiled = torch.compile(function, backend=Backend(debug=Debug(schedule_seed=seed)), dynamic=seed % 2 == 1)
    for rows in (37, 160)[: 1 + seed % 2]:
        args = medley_arguments(rows, device)
        for actual, expected in zip(compiled(*args), function(*args), strict=True):
            assert_close(actual, expected)


def test_code_does_not_grow_with_the_number_of_pieces(device):
    few = explain(lambda x: slices(x, 50), random(6400, 500, device=device)).kernels
    many = explain(lambda x: slices(x, 5000), random(64, 500, device=device)).kernels
    assert len(many) == 1
    assert len(many[0].source) < 1.1 * len(few[0].source)


def test_a_bad_index_in_one_member_raises():
    def function(words, ids):
        return torch.cat([words[ids + i] for i in range(8)], dim=1)

    with pytest.raises(IndexError):
        torch.compile(function, backend="fusile")(torch.randn(10, 64), torch.arange(5000) % 4)


def test_producers_write_into_their_slices(device):
    x, y = random(64, 256, device=device), random(64, 128, device=device)
    report = explain(lambda x, y: torch.cat([x.softmax(1), y.softmax(1)], 1), x, y, assertion=assert_close)
    assert schedules(report) in (["reduction", "reduction"], ["horizontal"])
    report = explain(lambda x, y: torch.cat([torch.stack([x, x * 2]), torch.cat([y, -y], 1)[None]]), x, y)
    assert len(report.kernels) == 1


@pytest.mark.parametrize("join", [torch.stack, torch.cat, lambda parts: torch.cat(parts, -1)])
def test_matmuls_write_into_their_slices(join, device):
    x, weights = random(2, 8, 32, device=device), [random(16, 32, device=device) + i for i in range(3)]
    report = explain(
        lambda x, *ws: join([F.linear(x, w) for w in ws]),
        x,
        *weights,
        assertion=assert_close,
        options={"matmul": "aten"},
    )
    assert (report.kernels, len(report.fallbacks)) == ([], 3)


@pytest.mark.parametrize("split", [64, 32, 127, 1])
def test_a_cat_that_feeds_a_kernel_splits_its_loop(split, device):
    def rotate(x, scale):
        return x + torch.cat([-x[..., split:], x[..., :split]], dim=-1) * scale

    x = random(64 if device == "cuda" else 2, 8, 100, 128, device=device)
    (kernel,) = explain(rotate, x, random(100, 128, device=device)).kernels
    assert kernel.schedule == ("pointwise" if split == 64 else "horizontal")
    if split == 64:
        assert "select" not in kernel.source
        assert " ? " not in kernel.source


def test_look_alikes_in_a_loop_share_one_piece_of_code(device):
    def function(*xs):
        return [(x * (i / 3)).relu() + 1 for i, x in enumerate(xs, 4)]

    # Larger ones would add up to enough for prefetching, which is code too.
    xs = [random(2 + 10**power + i, device=device) for i in range(8) for power in (0, 3, 4)]
    few, many = (explain(function, *xs[:count]).kernels for count in (6, 24))
    assert [kernel.schedule for kernel in many] == ["horizontal"]
    assert len(many[0].source) < 1.1 * len(few[0].source)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.int8])
def test_constants_of_any_dtype_go_into_the_table(dtype, device):
    def function(*xs):
        return [torch.where(x > 0, x * (-3 - i), 100 - i) for i, x in enumerate(xs)]

    xs = [random(5 + i, dtype=dtype, device=device) for i in range(40)]
    assert schedules(explain(function, *xs)) == ["horizontal"]


@pytest.mark.parametrize("count", [2, 6])
def test_transposed_pieces_are_tiled_within_the_launch(count, device):
    xs = [random(300 + 8 * i, 520, device=device) for i in range(count)]
    (kernel,) = explain(lambda *xs: torch.cat([xs[0].view(520, -1), *(x.t() for x in xs)], 1), *xs).kernels
    assert kernel.schedule == "horizontal"
    assert "__shared__" in kernel.source if device == "cuda" else "masked.gather" not in kernel.source


def test_norms_of_many_lengths_share_a_launch(device):
    xs = [random(40 + 97 * i, device=device) for i in range(60)]
    assert schedules(explain(lambda *xs: torch._foreach_norm(xs), *xs, assertion=assert_close)) == ["horizontal"]


def test_look_alike_reductions_share_a_launch(device):
    xs = [random(2 + i, 40, device=device) for i in range(10)]
    assert schedules(explain(lambda *xs: [x.softmax(1) for x in xs], *xs, assertion=assert_close)) == ["horizontal"]


def test_small_strangers_share_a_launch_unless_a_step_lies_between(device):
    x, y = random(8, 8, device=device), random(5, dtype=torch.int64, device=device)
    assert schedules(explain(lambda x, y: (x * 2, y + 1), x, y)) == ["horizontal"]
    report = explain(lambda x: (a := x * 2, (a @ a)[0] + 1), x, assertion=assert_close, options={"matmul": "aten"})
    assert schedules(report) == ["pointwise", "pointwise"]


def test_waiting_for_a_launch_keeps_no_large_temporaries_alive(device):
    def function(x, *weights):
        return [(x @ w).relu() for w in weights]

    weights = [random(4, 1024, device=device) + i for i in range(4)]
    report = explain(
        function, random(1024, 4, device=device), *weights, assertion=assert_close, options={"matmul": "aten"}
    )
    assert schedules(report) == ["pointwise"] * 4
