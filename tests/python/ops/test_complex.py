"""Complex tensors, which kernels see as pairs of reals."""

import math

import pytest
import torch

import fusile
from eager import assert_like_eager, compile_whole

DTYPES = [torch.complex64, torch.complex128]

ELEMENTWISE = {
    "add": lambda x, y: x + y,
    "alpha": lambda x, y: torch.sub(x, y, alpha=2 - 1j),
    "numbers": lambda x, y: 1 - x * 2j,
    "with_real": lambda x, y: x * y.real + y.imag,
    "mul": lambda x, y: x * y.conj(),
    "div": lambda x, y: x / y,
    "div_by_real": lambda x, y: x / y.real,
    "reciprocal": lambda x, y: x.reciprocal(),
    "square": lambda x, y: x.square(),
    "neg": lambda x, y: -x,
    "abs": lambda x, y: x.abs(),
    "angle": lambda x, y: x.angle(),
    "exp": lambda x, y: x.exp(),
    "sgn": lambda x, y: x.sgn(),
    "polar": lambda x, y: torch.polar(x.real, x.imag),
    "complex": lambda x, y: torch.complex(x.imag, y.real),
    "compare": lambda x, y: (x == y) | (x != 1) & x.isnan(),
    "where": lambda x, y: torch.where(x.real > 0, x, y.real),
}


def parts(result):
    return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result


def elementwise(x, y):
    return {name: fn(x, y) for name, fn in ELEMENTWISE.items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_infinities_and_nans_are_eagers(dtype, device):
    edges = torch.tensor([0.0, -0.0, 1, -2.5, 0.3, math.inf, -math.inf, math.nan], dtype=dtype.to_real())
    numbers = torch.view_as_complex(torch.cartesian_prod(edges, edges)).to(device)
    x, y = numbers.repeat_interleave(64), numbers.repeat(64)
    assert fusile.explain(elementwise, x, y).fallbacks == []
    actual, expected = ({k: parts(v) for k, v in fn(x, y).items()} for fn in (compile_whole(elementwise), elementwise))
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nothing_overflows_that_eager_keeps_finite(dtype, device):
    def fn(x, near_overflow):
        return x.abs(), x / x.conj(), x.sgn(), near_overflow.exp()

    limits = torch.finfo(dtype)
    x = torch.tensor([limits.max / 8, limits.tiny * 8], dtype=dtype, device=device) * (1 + 2j)
    near_overflow = torch.tensor([0.8j, 1e-20j, 0], dtype=dtype, device=device) + math.log(limits.max) + 0.2
    for actual, expected in zip(compile_whole(fn)(x, near_overflow), fn(x, near_overflow), strict=True):
        torch.testing.assert_close(parts(actual), parts(expected), rtol=20 * limits.eps, atol=0)


def moved_and_reduced(x, y):
    z = torch.cat([x.T[::2], y.conj().T.flip(0), x.real.T]) * 2
    rows = z.reshape(-1, 2, 3).permute(2, 0, 1)[[2, 0]].roll(1, 1)
    return (
        rows + 1,
        z.sum(0),
        z.mean(),
        torch.linalg.vector_norm(z, dim=1),
        z.to(torch.complex128),
        torch.stack(z.chunk(2, 1)),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_and_reductions_are_generated(dynamic, device):
    x, y = torch.randn(2, 6, 4, dtype=torch.complex64, device=device)
    assert_like_eager(moved_and_reduced, x, y.conj(), compiled=compile_whole(moved_and_reduced, dynamic=dynamic))
    assert fusile.explain(moved_and_reduced, x, y, dynamic=dynamic).fallbacks == []


def written(x, y):
    z = x * y
    z.real.mul_(2)
    z[1] = 3j
    x.imag.add_(y.real)
    y += z
    return z


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: ((z := x * y), z.real, z.imag, z.T, z.conj(), torch.view_as_real(z)),
        lambda x, y: (x.real, x[1:].imag, torch.view_as_complex(pairs := torch.view_as_real(y) + 1), pairs),
        lambda x, y: ((x + y).imag, x * y, x * y, (x - y)[1:]),
        lambda x, y: torch.view_as_real((x * y)[1]).as_strided([8], [1], 0) + 1,
        written,
    ],
)
def test_results_share_memory_as_in_eager(fn, device):
    assert_like_eager(fn, *(torch.randn(3, 4, dtype=torch.complex64, device=device) for _ in range(2)))


def rotary(x, turns):
    return (
        torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns[:, None])
        .flatten(-2)
        .type_as(x)
    )


def spectral(x, weight):
    spectrum = torch.fft.rfft(x) * torch.polar(weight.abs(), weight)
    return torch.fft.irfft(spectrum / (1 + spectrum.abs())) + spectrum.angle().sin().sum()


def test_a_rotary_embedding_is_one_kernel(device):
    x, turns = torch.randn(2, 9, 4, 16, device=device), torch.randn(9, 8, dtype=torch.complex64, device=device)
    assert_like_eager(rotary, x, turns)
    report = fusile.explain(rotary, x.bfloat16(), turns)
    assert (len(report.kernels), report.fallbacks) == (1, [])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("pairs", [8, 37, 64])
def test_pairs_of_any_count_are_interleaved(pairs, dtype, device):
    def fn(x, scale):
        first, second = x[..., ::2], x[..., 1::2]
        swapped = torch.stack([second * scale, -first], -1).flatten(-2)
        x.unflatten(-1, (-1, 2)).mul_(scale[..., None])
        return swapped, scale.repeat_interleave(2, -1)

    assert_like_eager(fn, *(torch.randn(3, 5, size, dtype=dtype, device=device) for size in (2 * pairs, pairs)))


def test_only_the_transforms_themselves_fall_back(device):
    x, weight = torch.randn(5, 32, device=device), torch.randn(17, device=device)
    assert_like_eager(spectral, x, weight)
    assert fusile.explain(spectral, x, weight).fallbacks == ["aten._fft_r2c.default", "aten._fft_c2r.default"]


@pytest.mark.parametrize(
    ("fn", "second"), [(rotary, ((9, 8), torch.complex128)), (spectral, ((9,), torch.float64))], ids=["rotary", "fft"]
)
def test_gradients_are_eagers(fn, second, device):
    x = torch.randn(2, 9, 4, 16, dtype=torch.float64, device=device, requires_grad=True)
    leaves = [x, torch.randn(second[0], dtype=second[1], device=device, requires_grad=True)]
    gradients = (torch.autograd.grad(run(*leaves).sin().sum(), leaves) for run in (compile_whole(fn), fn))
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)
