"""Numbers at the edges of their dtypes, and sizes at the edges of what tracing assumed."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import assert_close, check
from eager import compile_whole


def outcome(run, *args):
    try:
        return run(*args)
    except RuntimeError:
        return None


WITH_A_SIZE = {
    "upper bound": lambda x, n: x.clamp(0, n),
    "lower bound": lambda x, n: x.clamp(min=-n),
    "lower bound above": lambda x, n: x.clamp_min(n),
    "upper bound below": lambda x, n: x.clamp_max(-n),
    "fill": lambda x, n: torch.full_like(x, n),
    "masked fill": lambda x, n: x.masked_fill(x > 7, n),
    "choice": lambda x, n: torch.where(x > 7, n, x),
    "alpha": lambda x, n: torch.add(x, x, alpha=n),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "fill with a float": lambda x, n: torch.full_like(x, n * 1.5),
    "sum": lambda x, n: x + n,
    "comparison": lambda x, n: x < n,
    "remainder": lambda x, n: x % n,
}


@pytest.mark.parametrize("name", WITH_A_SIZE)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float16])
def test_a_number_that_comes_with_each_call_may_be_out_of_range(name, dtype, device):
    def fn(x, table):
        return WITH_A_SIZE[name](x, len(table))

    compiled, x = compile_whole(fn, dynamic=True), torch.tensor([7, 50, 100], dtype=dtype, device=device)
    for size in (9, 200, 300, 50257, 70001):
        table = torch.empty(size, 0)
        torch.testing.assert_close(
            outcome(compiled, x, table), outcome(fn, x, table), msg=lambda text, size=size: f"{size}: {text}"
        )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_has_nans_and_infinities(dtype, device):
    codes = torch.arange(256, device=device).byte().view(dtype)
    for test in (torch.isnan, torch.isinf):
        assert torch.equal(compile_whole(lambda x, test=test: test(x))(codes), test(codes.float()))


def test_float64_is_narrowed_as_often_as_in_eager(device):
    ties = torch.tensor(
        [1 + 2.0**-bits for bits in (3, 4, 8, 11)] + [2.0**-25, 65520, 3.4e38, 1e300, 1e-300], dtype=torch.float64
    )
    x = (ties[:, None] * torch.tensor([1, 1 + 2**-40, 1 - 2**-40, -1 - 2**-40], dtype=torch.float64)).to(device)
    dtypes = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    cases = {dtype: lambda x, dtype=dtype: x.to(dtype).float() for dtype in dtypes}
    check(cases | {"a number": lambda x: x.half().clamp(min=1 + 2**-11 + 2**-30)}, x)


@pytest.mark.parametrize("scale", [1e20, 1e-30, 1e37])
def test_a_deviation_that_float32_holds_is_found_on_the_cpu(scale):
    x = torch.tensor([[1.0, -1.0, 3.0], [3.0, 3.0, 2.0]]) * scale
    cases = {"all": lambda x: x.std(), "rows": lambda x: torch.std_mean(x, 1), "columns": lambda x: x.std(0)}
    check(cases, x, assertion=lambda ours, theirs: torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0))


def test_subnormal_probabilities_are_not_zero(device):
    x = torch.tensor([[0.0, -88.0, -89.0]], dtype=torch.bfloat16, device=device)
    check(
        {"softmax": lambda x: x.softmax(-1).log(), "sigmoid": lambda x: x[:, :2].sigmoid().log()},
        x,
        assertion=assert_close,
    )


def test_nearest_exact_on_the_border_of_two_pixels(device):
    def resized(sizes, memory_format=torch.contiguous_format):
        def case(row):
            image = row.expand(1, 4, *[2] * len(sizes)).contiguous(memory_format=memory_format)
            return F.interpolate(image, sizes, mode="nearest-exact")

        return case

    cases = {str(sizes): resized(sizes) for n in (41, 47, 55, 61, 83) for sizes in ([n], [3, n], [130, n], [3, 3, n])}
    cases |= {
        "channels last": resized([130, 41], torch.channels_last),
        "in 3-d": resized([3, 3, 41], torch.channels_last_3d),
    }
    check(cases, torch.arange(2.0, device=device))


@pytest.fixture
def sizes_from_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield


@pytest.mark.usefixtures("sizes_from_data")
@pytest.mark.parametrize(
    ("mode", "rank"), [("nearest", 3), ("nearest", 4), ("nearest", 5), ("nearest-exact", 4), ("bilinear", 4)]
)
def test_resizing_the_rows_that_a_mask_chose(mode, rank, device):
    def fn(x, mask):
        return F.interpolate(x[mask], scale_factor=2, mode=mode)

    compiled, x = compile_whole(fn), torch.randn(7, *[3] * (rank - 1), device=device)
    for count in (3, 1, 0):
        mask = torch.arange(7, device=device) < count
        torch.testing.assert_close(compiled(x, mask), fn(x, mask))


OF_CHOSEN_ROWS = {
    "squeeze": lambda a, b: a.squeeze(),
    "squeeze one": lambda a, b: a.squeeze(0) + 1,
    "squeeze several": lambda a, b: a.squeeze((0, 1)).sum(0),
    "broadcast": lambda a, b: a * b,
    "broadcast the other": lambda a, b: (b * a).sum(0),
    "expand": lambda a, b: a.expand_as(b) + 1,
}


@pytest.mark.usefixtures("sizes_from_data")
@pytest.mark.parametrize("name", OF_CHOSEN_ROWS)
def test_a_size_from_data_that_is_one_gives_eagers_result_or_an_error(name, device):
    def fn(x, first, second):
        return OF_CHOSEN_ROWS[name](x[first], x[second])

    def observe(run, count):
        x, positions = torch.arange(21.0, device=device).view(7, 3), torch.arange(7, device=device)
        # PyTorch cannot trace the backward of such a squeeze.
        y = run(x.requires_grad_("squeeze" not in name), positions < count, positions > 3)
        return y, y.requires_grad and torch.autograd.grad(y.sum(), x)

    compiled = compile_whole(fn)
    torch.testing.assert_close(observe(compiled, 3), observe(fn, 3))
    if (actual := outcome(observe, compiled, 1)) is not None:
        torch.testing.assert_close(actual, observe(fn, 1))


def test_an_index_that_is_out_of_range_is_named():
    index = torch.arange(100) % 4
    index[37] = -77
    with pytest.raises(IndexError, match="-77 is out of bounds for a dimension of size 4"):
        compile_whole(lambda x, index: x[index] * 2)(torch.ones(4), index)


def test_a_bfloat16_deviation_has_eagers_range_on_the_cpu():
    x = torch.tensor([[1e20, -1e20, 3e19], [1e-30, -1e-30, 3e-31]]).bfloat16()
    torch.testing.assert_close(compile_whole(lambda x: x.std(1))(x), x.std(1), atol=0, rtol=1e-2)


def test_a_squeeze_is_checked_even_if_only_its_shape_is_used(device):
    compiled = compile_whole(lambda x: x.sum() * x[x[:, 0] > 0].squeeze().dim())
    assert compiled(torch.ones(3, 2, device=device)) == 12
    with pytest.raises(RuntimeError, match="squeeze"):
        compiled(torch.eye(3, 2, device=device))


def test_a_literal_is_not_flushed_for_good():
    compiled, x = compile_whole(lambda x: x * torch.tensor(1e-40)), torch.full((4,), 1e30)
    torch.set_flush_denormal(True)
    try:
        compiled(x)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(compiled(x), x * torch.tensor(1e-40), atol=0, rtol=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch._foreach_mul_([x], 0.5),
        lambda x: (x > 0).mul_(2),
        lambda x: x.expand(3, 4).fill_(x[2]),
        lambda x: (torch._assert_async(x.sum() > 99), x + 1),
    ],
)
def test_what_eager_refuses_but_tracing_does_not(fn):
    for run in (fn, torch.compile(fn, backend="fusile")):
        with pytest.raises(RuntimeError):
            run(torch.arange(4))
