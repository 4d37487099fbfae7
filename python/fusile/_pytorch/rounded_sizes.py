"""Sizes that are computed through floats, such as `int(n * 1.5)` and `ceil(n / 4)`, as arithmetic on integers."""

import functools
from typing import Any

import sympy  # type: ignore[import-untyped]
from torch.utils._sympy.functions import CeilToInt, FloatTrueDiv, FloorDiv, FloorToInt, IntTrueDiv, ToFloat, TruncToInt

# A double holds the product of any tensor's size and a float of so few bits exactly.
_MOST_IN_FRACTION = 1024


@functools.lru_cache(maxsize=1024)
def without_floats(expression: Any) -> Any:
    """What is not exact, as `int(n * 0.1)` is not, stays as it is."""
    return expression.replace(lambda part: isinstance(part, CeilToInt | FloorToInt | TruncToInt), _divided)


def _divided(rounding: Any) -> Any:
    (real,) = rounding.args
    # The last division may round, but never as far as a whole number.
    dividend, divisor = map(_exactly, real.args if isinstance(real, FloatTrueDiv | IntTrueDiv) else (real, sympy.S.One))
    if dividend is None or divisor is None or not divisor.is_Number or divisor == 0:
        return rounding
    top, bottom = (dividend / divisor).as_numer_denom()
    if isinstance(rounding, TruncToInt) and not top.is_nonnegative:
        return rounding
    return FloorDiv(top + bottom - 1 if isinstance(rounding, CeilToInt) else top, bottom)


def _exactly(real: Any) -> Any:
    """With fractions for its floats, or None."""
    if real.is_Float:
        fraction = sympy.Rational(real)
        return fraction if max(abs(fraction.p), fraction.q) <= _MOST_IN_FRACTION else None
    if isinstance(real, ToFloat):
        return real.args[0]
    if real.is_Add or real.is_Mul:
        parts = [*map(_exactly, real.args)]
        return None if None in parts else real.func(*parts)
    return real if real.is_integer else None
