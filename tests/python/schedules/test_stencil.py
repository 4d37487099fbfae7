"""Depthwise convolutions and pooling, forward and backward. Their operands are small integers, so sums are exact."""

import random

import pytest
import torch
import torch.nn.functional as F

from fusile._backend import Debug
from products import integers, laid_out
from watched import Watched, library_calls


def random_window(dice, most_taps):
    """The taps, stride, padding, dilation and pixels, each by dimension."""
    rank = dice.choice([1, 2, 2, 3])
    taps = [dice.choice([2, 3, 3, 4, 5, most_taps][: 8 - 2 * rank + (rank == 2) * 2]) for _ in range(rank)]
    stride, dilation = ([dice.choice(each) for _ in taps] for each in ([1, 1, 2, 3], [1, 1, 1, 2]))
    padding = [dice.randint(0, each // 2) for each in taps]
    pixels = [d * (t - 1) + dice.choice([1, 6, 14, 37][: 5 - rank]) for t, d in zip(taps, dilation, strict=True)]
    return taps, stride, padding, dilation, pixels


def random_image(dice, pixels):
    image = integers(dice.choice([1, 2, 5]), dice.choice([3, 8, 20]), *pixels)
    return dice.choice([image, image.movedim(1, -1).contiguous().movedim(-1, 1), laid_out(image, dice)])


def assert_exact_step(fn, arguments, seed, device, dtype):
    """The result and the gradients are those of float32, rounded. Returns the calls of a library."""
    graphs = []
    backend = Watched(graphs.append, Debug(seed if seed % 2 else None, "stencil"))
    compiled = torch.compile(fn, backend=backend, options={"matmul": "generated"})
    wide = [each.clone().requires_grad_() for each in arguments]
    narrow = [
        each.new_empty_strided(each.shape, each.stride(), device=device, dtype=dtype).copy_(each) for each in arguments
    ]
    narrow = [each.requires_grad_() for each in narrow]
    if seed % 6 == 4:
        torch._dynamo.maybe_mark_dynamic(narrow[0], [0, *range(2, narrow[0].dim())])
    actual, expected = compiled(*narrow), fn(*wide)
    upstream = integers(*expected.shape)
    ours = (actual, *torch.autograd.grad(actual, narrow, upstream.to(actual)))
    for each, exact in zip(ours, (expected, *torch.autograd.grad(expected, wide, upstream)), strict=True):
        assert torch.equal(each.cpu(), exact.to(dtype))
    return [call for graph in graphs for call in library_calls(graph)]


@pytest.mark.parametrize("seed", range(18))
def test_a_depthwise_convolution_and_its_gradients_are_exact(seed, device):
    dice = random.Random(seed)
    taps, stride, padding, dilation, pixels = random_window(dice, 7)
    image = random_image(dice, pixels)
    channels, convolve = image.size(1), getattr(F, f"conv{len(taps)}d")

    def fn(image, filters, bias):
        return convolve(image.abs(), filters, bias, stride, padding, dilation, channels).relu()

    arguments = image, integers(channels, 1, *taps), integers(channels)
    calls = assert_exact_step(fn, arguments, seed, device, dice.choice([torch.float32, torch.bfloat16, torch.float16]))
    assert device == "cpu" or calls == []


@pytest.mark.parametrize("seed", range(18))
def test_pooling_and_its_gradient_are_exact(seed, device):
    dice = random.Random(seed)
    taps, stride, padding, dilation, pixels = random_window(dice, 5)
    averages = len(taps) > 1 and dice.random() < 0.4
    pool = getattr(F, f"{'avg' if averages else 'max'}_pool{len(taps)}d")
    settings = {"divisor_override": 4} if averages else {"dilation": dilation}

    def fn(image):
        return pool(image.abs(), taps, stride, padding, **settings) * 2

    dtype = dice.choice([torch.float32, torch.float16])
    assert assert_exact_step(fn, [random_image(dice, pixels)], seed, device, dtype) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [3, 6, 8, 9, 49])
def test_an_average_of_every_sixteen_bit_float_is_rounded_as_a_quotient(count, dtype, device):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(1, 256, 256)
    actual = torch.compile(lambda x: F.avg_pool2d(x, 1, divisor_override=count), backend="fusile")(x)
    torch.testing.assert_close(actual.cpu(), (x.cpu().float() / count).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", [0, 1, 4])
def test_a_causal_convolution_drops_its_last_results(seed, device):
    def fn(x, filters):
        y = F.conv1d(x.transpose(1, 2), filters, padding=3, groups=24)[..., : x.size(1)]
        return (y * y.abs()).transpose(1, 2).contiguous()

    calls = assert_exact_step(fn, (integers(3, 40, 24), integers(24, 1, 4)), seed, device, torch.float32)
    assert device == "cpu" or calls == []


def test_a_cut_convolution_may_be_stored_and_verified(device):
    def fn(x, filters):
        y = F.conv1d(x, filters, padding=3, groups=24)[..., :40]
        return y, y.flip(2) @ x[0].t()

    arguments = integers(3, 24, 40).to(device), integers(24, 1, 4).to(device)
    compiled = torch.compile(fn, backend="fusile", options={"matmul": "generated", "verify": True})
    torch.testing.assert_close(compiled(*arguments), fn(*arguments), rtol=0, atol=0, check_stride=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU's backward saves less")
def test_a_backward_saves_no_small_convolution_and_narrow_positions():
    def saved_by(fn, *arguments):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            torch.compile(fn, backend="fusile")(*(each.cuda().requires_grad_() for each in arguments))
        return sorted((each.numel(), each.element_size()) for each in saved if each.numel() > 100)

    image = integers(2, 8, 20, 20)
    activated = saved_by(lambda x, w: F.silu(F.conv2d(x, w, None, 1, 1, 1, 8)), image, integers(8, 1, 3, 3))
    assert activated == [(image.numel(), 4)]
    assert (image.numel() // 4, 2) in saved_by(lambda x: F.max_pool2d(x, 3, 2, 1), image)


def test_an_infinite_gradient_reaches_only_the_pixels_of_its_window(device):
    def gradient_of(convolve, image):
        result = convolve(image.requires_grad_(), torch.ones(4, 1, 3, 3, device=image.device), None, 2, 1, 1, 4)
        upstream = torch.ones_like(result)
        upstream[0, 1, 2, 3] = torch.inf
        return torch.autograd.grad(result, image, upstream)[0].cpu()

    actual = gradient_of(torch.compile(F.conv2d, backend="fusile"), torch.ones(1, 4, 12, 12, device=device))
    assert actual.isinf().nonzero().tolist() == [[0, 1, y, x] for y in (3, 4, 5) for x in (5, 6, 7)]
    assert not actual.isnan().any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_tiles_and_vectors_that_overlap_add_once(in_place, layout, device):
    def fn(total, image, filters):
        result = F.conv2d(image, filters, padding=1, groups=21)
        return total.add_(result) if in_place else total + result

    total, image = (integers(2, 21, 37, 19).to(device).contiguous(memory_format=layout) for _ in range(2))
    filters = integers(21, 1, 3, 3).to(device)
    expected = fn(total.clone(), image, filters)
    assert torch.equal(
        torch.compile(fn, backend="fusile", options={"matmul": "generated"})(total, image, filters), expected
    )
