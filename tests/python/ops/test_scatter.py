"""Indexed writes, running totals and float8 casts. Sums are of small whole numbers, so their order does not show."""

import pytest
import torch

import fusile
from against_eager import assert_equal, awkward_values, check, check_dynamic, random
from eager import assert_like_eager


def assigned(x, key, value):
    result = x.clone()
    result[key] = value
    return result


def spread(x, at):
    return at[:, None, None].expand(-1, 2, x.shape[2])


# `x` has sizes (a, 4, c), `at` five positions below 3 that repeat, and `once` three that do not.
WRITES = {
    "index_put": lambda x, at, once: (
        x.index_put((once - x.shape[0],), x[0]),
        x.index_put((at, at[:, None]), x[0, 0], accumulate=True),
        assigned(x, (slice(None), once), x[:, :3].flip(0)),
        assigned(x, (once, slice(None), once), 1),
    ),
    "mask": lambda x, at, once: (assigned(x, x > 0, 1), assigned(x, x[..., 0] > 0, 0)),
    "slices": lambda x, at, once: (
        x.index_add(1, at, x[:, :1].expand(-1, 5, -1)),
        x.index_add(2, once, x[..., :3], alpha=1 if x.dtype == torch.bool else 2),
        x.index_copy(0, once, x[:3]),
        x.index_fill(-1, -1 - at, 1),
    ),
    "elements": lambda x, at, once: (
        x.scatter(0, spread(x, once), x.flip(1)),
        x.scatter(0, spread(x, at), 1),
        x.scatter_add(0, spread(x, at), x.repeat(2, 1, 1)),
    ),
}
REDUCING_WRITES = {
    name: lambda x, at, once, name=name: [
        x.scatter_reduce(0, spread(x, at), x.repeat(2, 1, 1), name, include_self=own) for own in (True, False)
    ]
    for name in ["sum", "prod", "amax", "amin", "mean"]
}
SCANS = {
    "totals": lambda x: (x.cumsum(0), x.cumsum(-1), (x.mT + x.mT).cumsum(1) * 2, x.sign().cumprod(1)),
    "extremes": lambda x: (*x.cummax(-1), *x.cummin(0)),
}


def arguments(shape, dtype, device):
    x = random(*shape, dtype=torch.int64, device=device).to(dtype)
    return x, torch.tensor([2, 0, 2, 1, 2], device=device), torch.tensor([2, 0, 1], device=device)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float32], ids=str)
def test_writes_at_indices(device, dtype):
    check(WRITES, *arguments((3, 4, 37), dtype, device), assertion=assert_equal)


def test_writes_that_reduce_with_symbolic_sizes(device):
    calls = [arguments(shape, torch.float32, device) for shape in [(6, 4, 37), (7, 4, 8)]]
    check_dynamic(WRITES | REDUCING_WRITES, calls, assert_equal)


def test_deterministic_mode_gives_the_same_bits_every_time(device):
    def accumulate(x, at):
        return x.new_zeros(3, 64).index_add(0, at, x)

    x, at = random(20000, 64, device=device), torch.randint(3, (20000,), device=device)
    torch.use_deterministic_algorithms(True)
    try:
        compiled = torch.compile(accumulate, backend="fusile")
        assert all(torch.equal(compiled(x, at), accumulate(x, at)) for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32], ids=str)
def test_running_totals(device, dtype):
    x = random(3, 70, 45, dtype=torch.int64, device=device).to(dtype)
    if dtype.is_floating_point:
        x[1, 5, 7] = torch.nan
    check(SCANS, x, assertion=assert_equal)


def test_running_totals_of_long_rows_with_symbolic_sizes(device):
    calls = [(random(*shape, dtype=torch.int64, device=device),) for shape in [(2, 70001), (3, 5), (5, 1024)]]
    check_dynamic(SCANS, calls, assert_equal)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_casts_have_eagers_bits(device, dtype):
    every_half = torch.arange(2**16, dtype=torch.int32).short().view(torch.float16).float()
    x = torch.cat([every_half, every_half * 1.0001, awkward_values(torch.float32)])
    cases = {
        "rounded": lambda x, codes: (x.to(dtype).float(), (x * 2).bfloat16().to(dtype)[1::2].half()),
        "bits": lambda x, codes: x.nan_to_num().to(dtype).view(torch.uint8),
        "widened": lambda x, codes: codes.view(dtype).float(),
    }
    check(cases, x.to(device), torch.arange(256, dtype=torch.uint8, device=device))


def by_index(cache, key, position):
    cache[1, :, position] = key
    return cache[1] @ key.mT


def by_slice(cache, key, position):
    cache[1, :, 5:7] = key * 2
    first = cache[1] @ key.mT
    cache[0, :, 5:7].copy_(first[:, :2, :1])
    return cache[0] @ key.mT


def by_index_copy(cache, key, position):
    cache.index_copy_(2, position, key.expand(2, -1, -1, -1))
    return cache[0] @ key.mT


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("update", [by_index, by_slice, by_index_copy])
def test_a_cache_is_updated_by_one_kernel_and_never_copied(device, update, dynamic):
    cache, key = random(2, 3, 4096, 16, device=device), random(3, 2, 16, device=device)
    args = (cache, key, torch.tensor([9, 4], device=device))
    compiled = torch.compile(update, backend="fusile", fullgraph=True, dynamic=dynamic)
    assert_like_eager(update, *args, compiled=compiled)
    report = fusile.explain(update, *args, dynamic=dynamic, options={"matmul": "aten"})
    assert len(report.kernels) == (2 if update is by_slice else 1), report
    assert set(report.fallbacks) == {"aten.bmm.default"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_scatters_count_past_their_precision(dtype, device):
    def function(at, ones):
        zeros = ones.new_zeros(2, 16)
        return zeros.scatter_add(0, at[:, None].expand(ones.shape), ones), zeros.index_add(0, at, ones)

    at, ones = torch.arange(6000, device=device) % 2, torch.ones(6000, 16, dtype=dtype, device=device)
    for total in torch.compile(function, backend="fusile")(at, ones):
        assert torch.equal(total, torch.full_like(total, 3000))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("count", [1, 24])
@pytest.mark.parametrize(("padding", "by_frequency"), [(-1, False), (7, False), (7, True)])
def test_a_large_tables_gradient_is_summed_for_the_rows_in_use(padding, by_frequency, count, dynamic, device):
    def function(gradient, at):
        return torch.ops.aten.embedding_dense_backward(gradient, at, 5000, padding, by_frequency)

    at = torch.tensor([4999, 7, 0, 0, 4999, 31] * 4, device=device)[:count].view(-1, min(count, 3))
    gradient = torch.randint(-4, 5, (*at.shape, 64), device=device).bfloat16()
    compiled = torch.compile(function, backend="fusile", fullgraph=True, dynamic=dynamic)
    assert_like_eager(function, gradient, at, compiled=compiled)
    if dynamic and count > 1:
        many = torch.randint(5000, (2000, 3), device=device)
        assert_like_eager(function, torch.ones(2000, 3, 64, device=device).bfloat16(), many, compiled=compiled)
    report = fusile.explain(function, gradient, at, dynamic=dynamic)
    assert not report.fallbacks
    assert sum(kernel.bytes for kernel in report.kernels) < 1.5 * function(gradient, at).nbytes


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.float16, torch.float64], ids=str)
def test_exact_scans_carry_from_vector_to_vector(device, dtype):
    scans = {"extremes": lambda x: (*x.cummax(1), *x.cummin(1))}
    if not dtype.is_floating_point:
        scans["totals"] = lambda x: (x.cumsum(1), (x | True).cumprod(1), x.cumsum(1, dtype=torch.int8))
    rows = [random(5, length, dtype=torch.int64, device=device).to(dtype) for length in (131, 64, 17, 3)]
    for x in rows if dtype.is_floating_point else ():
        x[0, -2], x[1] = torch.nan, x[1].sign() * 0
    check(scans, rows[1], assertion=assert_equal)
    check_dynamic(scans, [(x,) for x in rows], assert_equal)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_running_extreme_has_the_sign_of_the_last_zero(device, dtype):
    x = random(40, 37, dtype=torch.int64, device=device).to(dtype) * 0
    signs = {"signs": lambda x: [each.values.signbit() for dim in (0, 1) for each in (x.cummax(dim), x.cummin(dim))]}
    check(signs, x, assertion=assert_equal)
    check(signs, x[:3, :3].clone(), assertion=assert_equal)
