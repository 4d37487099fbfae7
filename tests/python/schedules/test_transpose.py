"""Kernels whose operands disagree about the innermost dimension.

FUSILE_TEST_GRAPHS sets how many permutations the sweep tries, and FUSILE_TEST_SEED the seed of the first.
"""

import math
import os
import random

import pytest
import torch

import fusile
from against_eager import DTYPES, assert_close, assert_identical
from against_eager import random as filled
from fusile._backend import Debug
from watched import Watched

BATCH = 20
FIRST = int(os.environ.get("FUSILE_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUSILE_TEST_GRAPHS", 5 * BATCH)))
SIZES = [2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17, 31, 32, 33, 56, 64, 65, 100, 128, 129, 200, 257]


def reshaped_on_both_sides(x, y, z, order):
    flat = x.flatten().view(x.shape).permute(order).reshape(x.shape)
    return flat * y.view(x.shape), flat.flatten()[1:] + y.flatten()[:-1]


def in_place(x, y, z, order):
    y.add_(x.permute(order) * z)
    x.mul_(x)
    return ()


def back_and_forth(x, y, z, order):
    mixed = x.permute(order) * y
    return mixed.contiguous(), (mixed + z).permute([order.index(d) for d in range(x.dim())]).contiguous()


# `y` is contiguous and `z` broadcast, both in the permuted shape.
PROGRAMS = [
    lambda x, y, z, order: (x.permute(order).contiguous(),),
    lambda x, y, z, order: (y + x.permute(order) * z,),
    lambda x, y, z, order: ((x.permute(order) * z).contiguous(), x * x),
    lambda x, y, z, order: (torch.where(x.permute(order) > z, y, z), (x > 0).permute(order).contiguous()),
    lambda x, y, z, order: ((x[:1].permute(order) + y.narrow(order.index(x.dim() - 1), 0, 1) * z).contiguous(),),
    lambda x, y, z, order: (y.double() + x.permute(order).unsqueeze(-1).amax(-1),),
    lambda x, y, z, order: (y * x.permute(order) + y.mT.contiguous().flip(0).mT,),
    lambda x, y, z, order: (torch.cat([x[1:], x[:1] * x[:1]]).permute(order).contiguous() * z,),
    reshaped_on_both_sides,
    in_place,
    back_and_forth,
]


def arguments(dice, shape, order, dtypes, device):
    def tensor(sizes, dtype):
        offset = dice.choice([0, 0, 1])
        return filled(math.prod(sizes) + offset, dtype=dtype, device=device)[offset:].view(sizes)

    permuted = [shape[d] for d in order]
    broadcast = [dice.choice([1, size]) for size in permuted]
    return tensor(shape, dtypes[0]), tensor(permuted, dtypes[1]), tensor(broadcast, dtypes[1])


def check_permutation(seed, device, kinds):
    dice = random.Random(seed)
    rank = dice.randint(2, 5)
    while math.prod(shape := dice.choices(SIZES, k=rank)) > 400_000:
        pass
    while (order := dice.sample(range(rank), rank)) == sorted(order):
        pass
    program = PROGRAMS[seed % len(PROGRAMS)]
    dtypes = dice.choices(DTYPES, k=2)
    if program is in_place or dice.random() < 0.5:
        dtypes[1] = dtypes[0]
    dynamic = dice.random() < 0.25

    def note_kinds(function):
        kinds.extend(step["schedule"] for step in function.steps if "schedule" in step)

    torch.compiler.reset()
    compiled = torch.compile(
        program, backend=Watched(note_kinds, Debug(seed, "transpose")), fullgraph=True, dynamic=dynamic
    )
    for sizes in [shape, [size + 1 for size in shape]] if dynamic else [shape]:
        ours, theirs = (arguments(random.Random(seed), sizes, order, dtypes, device) for _ in range(2))
        for actual, expected in zip(compiled(*ours, order) + ours, program(*theirs, order) + theirs, strict=True):
            assert_identical(actual, expected)
            assert actual.stride() == expected.stride() or 1 in actual.shape


@pytest.mark.parametrize("seeds", [SEEDS[i : i + BATCH] for i in range(0, len(SEEDS), BATCH)], ids=lambda s: s.start)
def test_forced_tiles_match_eager(seeds, device):
    kinds = []
    for seed in seeds:
        try:
            check_permutation(seed, device, kinds)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert 2 * kinds.count("transpose") >= len(seeds)


def schedules_of(function, *args, **compile_kwargs):
    results = []
    report = fusile.explain(lambda *args: results.append(function(*args)), *args, **compile_kwargs)
    assert_close(results[0], function(*args))
    return [kernel.schedule for kernel in report.kernels]


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((1000, 1001), (1, 0)),
        ((8, 64, 31, 33), (0, 2, 3, 1)),
        ((8, 224, 224, 3), (0, 3, 1, 2)),
        ((8, 3, 224, 224), (0, 2, 3, 1)),
        ((300_001, 2), (1, 0)),
        ((40_000, 3, 5), (0, 2, 1)),
        ((9000, 7, 9), (0, 2, 1)),
        ((500, 400, 3), (1, 0, 2)),
        ((6, 5, 4, 1000, 3, 2), (5, 4, 3, 2, 1, 0)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, False), (torch.int8, True)])
def test_mixed_layouts_are_tiled_by_default(shape, order, dtype, dynamic, device):
    x = filled(*shape, dtype=dtype, device=device)
    assert schedules_of(lambda x: (x.permute(order) * 2).contiguous(), x, dynamic=dynamic) == ["transpose"]


@pytest.mark.parametrize("shape", [(2051, 2049), (2048, 2049), (2051, 2048)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_odd_rows_are_written_in_two_layouts_at_once(shape, dtype, device):
    def fn(x):
        return x * 2, (x * 2).T.contiguous()

    assert schedules_of(fn, filled(*shape, dtype=dtype, device=device)) == ["transpose"]


def test_layouts_count_and_not_operators(device):
    x, y = filled(512, 512, device=device), filled(512, 512, device=device).t()
    assert schedules_of(torch.add, x, y) == ["transpose"]
    assert schedules_of(lambda x, y: x + y.t(), x, y) == ["pointwise"]


def test_one_input_feeds_both_groups(device):
    x = filled(500, 500, device=device)
    assert schedules_of(lambda x: x + x.t(), x) == ["transpose"]
    y = filled(500, 500, device=device)
    assert schedules_of(lambda x, y: ((x + y.t()).sin(), y.cos()), x, y) == ["transpose"]


def test_an_operand_in_no_group_is_read_before_it_is_overwritten(device):
    def function(a, b, x):
        products = a + x, b * x
        x.add_(1)
        return products

    a, b = filled(1024, 1024, device=device), filled(1024, 1024, device=device).t()
    ours, theirs = (filled(1024, 1024, 8, device=device)[..., 0] for _ in range(2))
    assert_identical(torch.compile(function, backend="fusile")(a, b, ours)[0], function(a, b, theirs)[0])
    assert_identical(ours, theirs)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_narrow_pixel_shuffle_tiles_single_rows_on_the_cpu(factor):
    def shuffle(x):
        return torch.nn.functional.pixel_shuffle(x, factor)

    # A side that took in the next row too would leave the stores lines of `factor` elements.
    x = filled(4, 36, 20, 28, device="cpu")
    (kernel,) = fusile.explain(shuffle, x).kernels
    assert {kernel.knobs["tile_0"], kernel.knobs["tile_1"]} == {28, factor}
    assert torch.equal(torch.compile(shuffle, backend="fusile")(x), shuffle(x))


def test_short_rows_that_join_up_only_in_part_are_not_streamed_on_the_cpu():
    # Streaming stores to parts of cache lines take ten times as long.
    x = filled(36, 32, 54, 10, 13, dtype=torch.bfloat16, device="cpu")
    (kernel,) = fusile.explain(lambda x: x.permute(0, 3, 1, 4, 2).contiguous(), x).kernels
    assert (kernel.schedule, kernel.knobs["stream"]) == ("transpose", 0)


def test_a_reshape_that_straddles_the_transpose_is_tiled(device):
    x = filled(600, 1000, device=device)
    assert schedules_of(lambda x: x.t().reshape(400, 1500).relu(), x) == ["transpose"]


@pytest.mark.parametrize(
    ("shape", "reason"), [((4, 5, 1), "too few elements"), ((100, 100, 64), "innermost dimension is shared")]
)
def test_the_report_says_why_a_tile_was_declined(shape, reason, device):
    report = fusile.explain(lambda x: x.transpose(0, 1).contiguous(), filled(*shape, device=device))
    assert [kernel.schedule for kernel in report.kernels] == ["pointwise"]
    assert reason in report.kernels[0].remark
    assert reason in str(report)
