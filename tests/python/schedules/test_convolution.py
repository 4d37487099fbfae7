"""Generated convolutions on the CPU. Their factors are small integers, so any order of summing is exact."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusile
from eager import assert_like_eager, compile_whole
from fusile._backend import Debug
from products import integers, laid_out, schedules_of
from watched import Watched, library_calls

GENERATED = {"matmul": "generated"}


def random_convolution(dice, is_depthwise=False):
    """A function, and its image, filters and bias."""
    rank = dice.choice([1, 2, 2, 3])
    groups = dice.choice([3, 16, 37] if is_depthwise else [1, 1, 1, 2, 3])
    inputs, outputs = (1, 1) if is_depthwise else (dice.choice([1, 3, 16, 21, 50]), dice.choice([2, 16, 33, 70]))
    taps = [dice.choice([1, 2, 3, 3, 5][: 7 - rank]) for _ in range(rank)]
    stride, dilation, padding = ([dice.choice(each) for _ in taps] for each in ([1, 1, 2, 3], [1, 1, 2], [0, 1, 2]))
    pixels = [d * (t - 1) + dice.choice([1, 4, 7, 16, 35][: 6 - rank]) for t, d in zip(taps, dilation, strict=True)]

    convolve = getattr(F, f"conv{rank}d")

    def fn(image, filters, bias):
        return convolve(image, filters, bias, stride, padding, dilation, groups).relu()

    image = integers(dice.choice([1, 2, 5]), groups * inputs, *pixels)
    image = dice.choice([image, image.movedim(1, -1).contiguous().movedim(-1, 1), laid_out(image, dice)])
    return fn, (image, integers(groups * outputs, inputs, *taps), integers(groups * outputs))


@pytest.mark.parametrize("kind", ["matmul", "stencil"])
@pytest.mark.parametrize("seed", range(24))
def test_any_window_and_schedule_give_the_exact_result(seed, kind):
    dice = random.Random(seed)
    fn, arguments = random_convolution(dice, kind == "stencil")
    dtype = dice.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    graphs = []
    backend = Watched(graphs.append, Debug(seed if seed % 2 else None, kind))
    compiled = torch.compile(fn, backend=backend, options=GENERATED, dynamic=seed % 6 == 4)
    narrow = [each.to(dtype) for each in arguments]
    actual = compiled(*narrow)
    assert torch.equal(actual, fn(*arguments).to(dtype))
    assert actual.stride() == fn(*narrow).stride()
    assert library_calls(graphs[0]) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(8))
def test_frozen_filters_are_packed_once_and_again_when_they_change(seed, dtype):
    fn, arguments = random_convolution(random.Random(100 + seed))
    image, filters, bias = (each.to(dtype) for each in arguments)
    filters = nn.Parameter(filters)
    compiled = compile_whole(lambda image: fn(image, filters, bias), options={**GENERATED, "freeze": True})
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(compiled(image), fn(image.float(), filters.float(), bias.float()).to(dtype))
            filters.sub_(1)


def test_a_residual_block_is_a_kernel_for_each_convolution():
    def stage(inputs, outputs, size, groups=1):
        return nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups), nn.BatchNorm2d(outputs), nn.ReLU()

    block = nn.Sequential(*stage(32, 64, 3), *stage(64, 64, 3, groups=64), *stage(64, 32, 1)).eval()
    x = torch.randn(2, 32, 20, 20).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        *padding, first, second, third = schedules_of(lambda x: block(x) + x, x, options={"freeze": True})
        assert [first, second, third] == ["matmul", "stencil", "matmul"]
        assert padding in ([], ["pointwise"])  # of the input, on some CPUs
        torch.testing.assert_close(compile_whole(block, options={"freeze": True})(x), block(x))


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    ("pixels", "taps", "padding", "dilation"),
    [((70,), (4,), 3, 1), ((33,), (3,), 0, 2), ((9, 20), (3, 3), 1, 1), ((8, 5), (1, 3), (0, 2), 2)],
)
def test_the_gradients_of_a_depthwise_convolution_are_generated(pixels, taps, padding, dilation, is_channels_last):
    def fn(image, filters, bias):
        return getattr(F, f"conv{len(taps)}d")(image, filters, bias, 1, padding, dilation, 24).relu()

    image = integers(3, *pixels, 24).movedim(-1, 1)
    arguments = [image if is_channels_last else image.contiguous(), integers(24, 1, *taps), integers(24)]
    arguments = [each.requires_grad_() for each in arguments]
    graphs = []
    actual, expected = torch.compile(fn, backend=Watched(graphs.append), options=GENERATED)(*arguments), fn(*arguments)
    upstream = integers(*expected.shape)
    for wanted in (arguments, arguments[1:2]):
        gradients = [torch.autograd.grad(each, wanted, upstream, retain_graph=True) for each in (actual, expected)]
        torch.testing.assert_close(*gradients, atol=0, rtol=0)
    assert [library_calls(graph) for graph in graphs] == [[], []]


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    ("pixels", "taps"), [((9, 20), (1, 1)), ((6, 24), (2, 8)), ((50,), (10,)), ((2, 4, 8), (2, 1, 8))]
)
def test_the_gradients_of_a_convolution_of_patches_are_generated(pixels, taps, is_channels_last):
    def fn(image, filters, bias):
        return getattr(F, f"conv{len(taps)}d")(image, filters, bias, taps).relu()

    image = integers(3, *pixels, 5).movedim(-1, 1)
    arguments = [image if is_channels_last else image.contiguous(), integers(24, 5, *taps), integers(24)]
    arguments = [each.requires_grad_() for each in arguments]
    graphs = []
    actual, expected = torch.compile(fn, backend=Watched(graphs.append), options=GENERATED)(*arguments), fn(*arguments)
    upstream = integers(*expected.shape)
    gradients = [torch.autograd.grad(each, arguments, upstream) for each in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    assert [library_calls(graph) for graph in graphs] == [[], []]


def test_a_nan_reaches_only_the_windows_that_hold_it():
    def fn(image, filters):
        return F.conv2d(image, filters, padding=1), F.conv2d(image, filters[:, :1], padding=1, groups=32)

    image = integers(1, 32, 9, 18)
    image[0, 5, 0, 17] = image[0, 31, 8, 0] = torch.nan
    assert_like_eager(fn, image, integers(32, 32, 3, 3) * 2 + 1, compiled=compile_whole(fn, options=GENERATED))


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("window", [{"dilation": 0}, {"dilation": -1}, {"padding": -1}], ids=str)
def test_a_window_that_eager_refuses_is_an_error(window, groups):
    def fn(image, filters):
        return F.conv2d(image, filters, groups=groups, **window)

    for run in (fn, compile_whole(fn)):
        with pytest.raises(RuntimeError, match=next(iter(window))):
            run(integers(2, 16, 20, 20), integers(16, 16 // groups, 3, 3))


def test_a_transposed_convolution_is_left_to_the_library():
    report = fusile.explain(F.conv_transpose2d, integers(1, 16, 8, 8), integers(16, 16, 3, 3), options=GENERATED)
    assert report.fallbacks == ["aten.convolution.default"]
