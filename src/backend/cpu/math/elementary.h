#pragma once

#include <numbers>

#include "kernel/code/number.h"

// The functions of the C library, for float32 and float64. The coefficients of each polynomial minimise the largest
// relative error of its function over the stated range.
namespace fusile::cpu {

/// A number as the sum of two, of which the second is less than the last place of the first.
struct Pair {
  Number high;
  Number low;
};

/// What rounding ln(2) to the dtype of `x` loses.
inline double ln2_low(Number x) {
  return x.either(std::numbers::ln2 - static_cast<float>(std::numbers::ln2), 0x1.abc9e3b39803fp-56);
}

Number exp(Number x);
/// e^x / 2^halvings, for a float32 that is not positive. What is below 2^-126 may be zero.
Number exp_of_negative(Number x, int halvings = 0);
/// With an error of little more than its one rounding.
Number exp_of_pair(Pair x);
/// A float32 from a float64 exponent, likewise.
Number narrow_exp2(Number x);
Number exp2(Number x);
Number expm1(Number x);
Number sigmoid(Number x);
Number sinh(Number x);
Number cosh(Number x);
Number tanh(Number x);
Number erf(Number x);
Number erfc(Number x);

Number log(Number x);
Number log2(Number x);
Number log10(Number x);
Number log1p(Number x);
Number asinh(Number x);
Number acosh(Number x);
Number atanh(Number x);
Number pow(Number x, Number y);

Number sin(Number x);
Number cos(Number x);
Number tan(Number x);
Number asin(Number x);
Number acos(Number x);
Number atan(Number x);
Number atan2(Number y, Number x);

}  // namespace fusile::cpu
