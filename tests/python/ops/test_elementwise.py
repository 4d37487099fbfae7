"""Elementwise operators: arithmetic, comparisons and casts have eager's bits, and the rest its accuracy."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims

from against_eager import (
    DTYPES,
    FLOATS,
    INTEGERS,
    assert_close,
    assert_equal,
    awkward_pairs,
    awkward_values,
    check,
    check_against_float64,
    check_dynamic,
    random,
    run_compiled,
)


def unary(*functions):
    return {function.__name__: lambda x, y, function=function: function(x) for function in functions}


def binary(*functions):
    return {function.__name__: function for function in functions}


FOR_ANY_DTYPE = {
    **binary(torch.add, torch.mul, torch.div, torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge),
    **binary(torch.logical_and, torch.logical_or, torch.logical_xor),
    **unary(torch.logical_not, torch.isnan, torch.isinf, torch.isposinf, torch.isneginf, torch.sign, torch.nan_to_num),
    "with numbers": lambda x, y: (x + 0.3, x * 0.3, x / 0.3, x + 3, x * 257, x / 7, x + True, x * 200000.0),
    "compared with numbers": lambda x, y: (x == 0.3, x > 0.3, x <= 2.5, x != 257, x >= -1, x == True),  # noqa: E712
    "where": lambda x, y: (torch.where(x < y, x, y), torch.where(x < y, 0.3, y), torch.where(x < y, 1, -1)),
    "masked_fill": lambda x, y: (x.masked_fill(x < y, 1), x.masked_fill(x < y, y[9])),
}
FOR_NUMBERS = {
    **binary(torch.sub, torch.rsub, torch.heaviside),
    **unary(torch.neg, torch.abs, torch.floor, torch.ceil, torch.trunc, torch.round, torch.relu, torch.reciprocal),
    "alpha": lambda x, y: (torch.add(x, y, alpha=3), torch.sub(x, y, alpha=3)),
    "from numbers": lambda x, y: (0.3 - x, x - 0.3, 3 - x, 0.3 / x),
    "small powers": lambda x, y: (x**0, x**1, x**2),
    "divided by a number": lambda x, y: (x // 3, x % 3, x.fmod(3), x.div(3, rounding_mode="trunc")),
}
FOR_INTEGERS = {
    **binary(torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, torch.pow),
    **binary(torch.bitwise_left_shift, torch.bitwise_right_shift),
    **unary(torch.bitwise_not, torch.signbit),
    "bits with numbers": lambda x, y: (x & 5, x | 5, x ^ 5, x << 3, x >> 3, x << 70, x >> 70, 1 << x),
    "powers": lambda x, y: (x**3, x**13, 3**x),
    "addcmul": lambda x, y: torch.addcmul(x, y, y, value=3),
}
FOR_FLOATS = {
    **binary(torch.copysign),
    **unary(torch.frac, torch.signbit),
    "real alpha": lambda x, y: (torch.add(x, y, alpha=0.3), torch.sub(x, y, alpha=0.3), torch.add(x, 0.7, alpha=0.3)),
    "addcmul": lambda x, y: (torch.addcmul(x, y, y), torch.addcmul(y, x, y, value=0.3)),
    # Dynamo itself takes torch.addcdiv apart when it has a value.
    "addcdiv": lambda x, y: (torch.addcdiv(x, x, y), torch.ops.aten.addcdiv(y, x, y, value=0.3)),
    "lerp": lambda x, y: (torch.lerp(x, y, 0.3), torch.lerp(x, y, 0.7), torch.lerp(x, y, y.roll(5))),
    "with a 0-d tensor": lambda x, y: (x * y[20].double(), y[20].double() * x, x / y[20].double(), x + y[20].double()),
    "nan_to_num with numbers": lambda x, y: x.nan_to_num(0.3, 7.0, -7.0),
    "leaky_relu": lambda x, y: (F.leaky_relu(x, 0.3), F.prelu(x, y[20:21])),
    "threshold": lambda x, y: (F.threshold(x, 0.3, 9.0), F.hardshrink(x, 0.3)),
}
# Which of -0.0 and 0.0 is the larger is open.
EXTREMES = {
    **binary(torch.minimum, torch.maximum, torch.fmin, torch.fmax),
    "clamp": lambda x, y: (x.clamp(1, 5), x.clamp(5, 1), x.clamp(min=0.3), x.clamp(max=4), x.clamp(0, math.nan)),
    "clamp to NaN": lambda x, y: (x.clamp_min(math.nan), x.clamp(1.0, math.nan), x.clamp_max(math.nan)),
    "clamp to tensors": lambda x, y: (x.clamp(y, y.roll(1)), x.clamp_min(y), x.clamp_max(y)),
}
DIVISIONS = {
    **binary(torch.floor_divide, torch.remainder, torch.fmod),
    "trunc": lambda x, y: x.div(y, rounding_mode="trunc"),
    "remainder of a number": lambda x, y: torch.remainder(7, y),
}
FUNCTIONS = {
    **unary(torch.sqrt, torch.rsqrt, torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log10),
    **unary(torch.log1p, torch.sigmoid, torch.logit, torch.erf, torch.erfc, torch.sin, torch.cos, torch.tan),
    **unary(torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh, torch.tanh, torch.asinh, torch.acosh),
    **unary(torch.atanh, torch.deg2rad, torch.rad2deg),
    **binary(torch.pow, torch.atan2, torch.logaddexp, torch.logaddexp2, torch.xlogy),
    # On a GPU, eager rounds the largest float64 up to infinity. The square of half of it still overflows.
    "hypot": lambda x, y: torch.hypot(x / 2, y / 2),
    "powers": lambda x, y: (x**3, x**-1, x**-2, x**0.5, x**-0.5, x**2.5, 0.5**x),
}
ACTIVATIONS = {
    **unary(F.gelu, F.silu, F.mish, F.hardsigmoid, F.hardswish, F.hardtanh, F.relu6, F.elu, F.selu, F.celu),
    **unary(F.softplus, F.logsigmoid, F.softshrink, F.glu, torch.sinc),
    "gelu by tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "with parameters": lambda x, y: (F.elu(x, 0.3), F.celu(x, 0.3), F.softplus(x, 3, 5), torch.logit(x, 0.125)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arithmetic_and_logic_have_eagers_bits(device, dtype):
    cases = FOR_ANY_DTYPE
    if dtype != torch.bool:
        cases = cases | FOR_NUMBERS | (FOR_FLOATS if dtype.is_floating_point else FOR_INTEGERS)
    check(cases, *awkward_pairs(dtype, device))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_quotient_by_negative_zero_is_below_zero(device, dtype):
    cases = {
        "of a root": lambda x: (x.rsqrt() < 0, x.rsqrt().exp(), x.rsqrt().relu(), x.rsqrt().clamp(min=-5)),
        "of a constant": lambda x: (x.abs() + 1) / -0.0 < 0,
    }
    check(cases, torch.full((35,), -0.0, dtype=dtype, device=device), assertion=assert_equal)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, *FLOATS], ids=str)
def test_extremes_keep_nan_and_infinities(device, dtype):
    check(EXTREMES, *awkward_pairs(dtype, device), assertion=assert_equal)


def test_what_needs_no_rounding_is_right_for_every_bfloat16(device):
    cases = {
        "signs": lambda x: (-x, x.abs(), x.copysign(x.flip(0))),
        "integers": lambda x: (x.floor(), x.ceil(), x.trunc(), x.round()),
        "a limit that fits": lambda x: x.float().clamp(min=0.5).bfloat16(),
        "a limit that does not": lambda x: x.float().clamp(min=0.3).bfloat16(),
    }
    check(cases, torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16), assertion=assert_equal)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_rounds_as_eager_does(device, dtype):
    x, y = awkward_pairs(dtype, device)
    undefined = (y == 0) | ((y == -1) & (x == torch.iinfo(dtype).min))
    check(DIVISIONS, x, y.masked_fill(undefined, 7))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_division_rounds_as_eager_does(device, dtype):
    x, y = awkward_pairs(dtype, device)
    # Eager's vectorised fmod gives NaN when the quotient overflows.
    x = x.masked_fill(x.isfinite() & (y != 0) & (x / y).isinf(), 0)
    by_numbers = {
        "by numbers": lambda x, y: (x // 1.1, x // -1.1, x // 0.0, x % 1.1, x.div(1.1, rounding_mode="trunc"))
    }
    check({name: case for name, case in DIVISIONS.items() if "number" not in name} | by_numbers, x, y)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_are_close_to_eager(device, dtype):
    check(FUNCTIONS, *awkward_pairs(dtype, device), assertion=assert_close)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_are_close_to_float64(device, dtype):
    x = torch.cat([torch.linspace(-30, 30, 1021), torch.tensor([math.nan, -1000.0, 1000.0])]).to(device, dtype)
    check_against_float64(ACTIVATIONS, x, x)


def test_casts_have_eagers_bits(device):
    def casts(x):
        # A float outside an integer's range has no defined conversion.
        whole = x.nan_to_num().clamp(0, 127) if x.is_floating_point() else x
        return [(whole if dtype in INTEGERS else x).to(dtype) for dtype in DTYPES]

    cases = {str(dtype): lambda *xs, i=i: casts(xs[i]) for i, dtype in enumerate(DTYPES)}
    check(cases, *(awkward_values(dtype).to(device) for dtype in DTYPES))


def test_operands_are_promoted_as_in_eager(device):
    def mixed(x, others):
        return [result for y in others for result in (x + y, x < y, x < y[20], x * y[20])]

    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    cases = {str(dtype): lambda *xs, i=i: mixed(xs[i], xs) for i, dtype in enumerate(dtypes)}
    check(cases, *(awkward_values(dtype).roll(i).repeat(2).to(device) for i, dtype in enumerate(dtypes)))


def test_symbolic_sizes_broadcast_and_act_as_numbers(device):
    cases = {
        "broadcast": lambda x, y: x[:, None] * y + y[:1],
        "as numbers": lambda x, y: (x * x.shape[0], x / y.shape[0], x < y.shape[0] - 4, y.shape[0] - x),
        "as bounds": lambda x, y: (x.clamp(max=y.shape[0] - 4), x.masked_fill(x > 0, y.shape[0])),
    }
    sizes = [(5, 3), (9, 7), (2, 40)]
    check_dynamic(cases, [(random(m, device=device), random(n, device=device)) for m, n in sizes])


def test_a_number_that_overflows_is_eagers_error(device):
    compiled = torch.compile(lambda x: x.masked_fill(x > 0, -1e9), backend="fusile")
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(random(4, dtype=torch.float16, device=device))


def test_the_fma_that_dynamo_emits_rounds_once(device):
    x = random(1024, device=device)
    (residual,) = run_compiled({"fma": lambda x: inductor_prims.fma(x, x, -(x * x))}, x)
    assert torch.equal(residual, (x.double() * x.double() - x * x).float())
