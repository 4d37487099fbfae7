"""Convolutions work in channels-last, and nothing else can tell."""

import json
import tempfile

import pytest
import torch
import torch.nn.functional as F

from eager import assert_like_eager, compile_whole


def integers(*shape, device):
    """Sums of their products are exact in any order, in bfloat16 too."""
    return torch.randint(-1, 2, shape, device=device).to(torch.float32 if device == "cpu" else torch.bfloat16)


def network(x, wide, single, depthwise):
    first = F.max_pool2d(F.conv2d(x, wide, padding=1).clamp(-1, 1), 2)
    second = F.conv2d(F.conv2d(first, single).sign() + first, depthwise, padding=1, groups=4).sign()
    joined = torch.cat([second[:, :2], F.conv_transpose2d(second, wide, padding=1)[:, 2:].sign()], 1)
    last = F.conv2d(F.interpolate(joined, scale_factor=2), wide)
    return last, last.flatten(1)[:, ::3], last.as_strided([5, 5], [7, 1]) * 2, last.sum((2, 3))


def arguments(device, size=12):
    shapes = [(3, 4, size, size), (4, 4, 3, 3), (4, 4, 1, 1), (4, 1, 3, 3)]
    return [integers(*shape, device=device) for shape in shapes]


def images_in_channels_last(compiled, *args):
    compiled(*args)
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*args)
    # In PyTorch 2.11, only the trace has the strides.
    with tempfile.NamedTemporaryFile() as trace:
        profile.export_chrome_trace(trace.name)
        with open(trace.name) as file:
            events = json.load(file)["traceEvents"]
    return [event["args"]["Input Strides"][0][1] == 1 for event in events if event.get("name") == "aten::_convolution"]


@pytest.mark.parametrize("matmul", ["generated", "aten"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_network_is_converted_and_its_results_keep_eagers_strides(device, matmul, dynamic):
    compiled = compile_whole(network, dynamic=dynamic, options={"matmul": matmul})
    for size in (12, 14) if dynamic else (12,):
        assert_like_eager(network, *arguments(device, size), compiled=compiled)
    layouts = images_in_channels_last(compiled, *arguments(device))
    # The transposed convolution is never generated.
    assert len(layouts) >= (1 if matmul == "generated" else 4) and all(layouts)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"])
def test_a_single_convolution_is_converted_if_a_kernel_reads_its_result(name, dtype):
    convolve, rank = getattr(F, name), int(name[-2])
    args = integers(2, 8, *[9] * rank, device="cuda").to(dtype), integers(8, 8, *[3] * rank, device="cuda").to(dtype)

    def activated(x, filters):
        return convolve(x, filters).relu()

    compiled = compile_whole(activated, options={"matmul": "aten"})
    assert_like_eager(activated, *args, compiled=compiled)
    assert images_in_channels_last(compiled, *args) == [True]
    assert images_in_channels_last(compile_whole(lambda x, filters: convolve(x, filters)), *args) == [False]


def test_images_that_the_caller_sees_are_not_converted(device):
    def both(x, filters):
        hidden = F.conv2d(x, filters).sign()
        return hidden, F.conv2d(hidden, filters)

    assert images_in_channels_last(compile_whole(both), *arguments(device)[:2]) == [False, False]


def test_images_that_are_smaller_than_their_filters_are_not_converted(device):
    def twice(x, filters):
        return F.conv2d(F.conv2d(x, filters, padding=1).sign(), filters)

    args = integers(1, 32, 4, 4, device=device), integers(32, 32, 3, 3, device=device)
    assert images_in_channels_last(compile_whole(twice, options={"matmul": "aten"}), *args) == [False, False]


def test_16_bit_images_are_not_converted_on_the_cpu():
    """There the layout would change the rounding."""
    layouts = images_in_channels_last(compile_whole(network), *(each.bfloat16() for each in arguments("cpu")))
    assert layouts == [False] * 5
