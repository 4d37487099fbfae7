#include <cmath>

#include "backend/cpu/math/elementary.h"

namespace fusile::cpu {
namespace {

using std::numbers::ln2;
using std::numbers::log10e;
using std::numbers::log2e;

/// x == 2^exponent * (1 + fraction), with 1 + fraction between the square roots of 1/2 and 2, for a finite x > 0.
struct Split {
  Number exponent;
  Number fraction;
};

Split split(Number x) {
  const int shift = x.fraction_bits();
  const Number scaled_up = (x * std::ldexp(1.0, shift)).bits() - (int64_t{shift} << shift);
  const Number bits = select(x < std::ldexp(1.0, 1 - x.bias()), scaled_up, x.bits());
  const Number exponent = (bits - x.like(std::numbers::sqrt2 / 2).bits()) >> shift;
  // Only AVX-512 converts 64-bit integers.
  const Number as_float =
      x.is_wide() ? (exponent + x.like(x.rounder()).bits()).as_float() - x.rounder() : exponent.cast(x.dtype());
  return {as_float, (bits - (exponent << shift)).as_float() - 1};
}

/// ln(1 + f), for such a fraction.
Number small_log1p(Number f) {
  const Number tail = polynomial(
      f, {-0.499999911, 0.333339512, -0.250017554, 0.199620724, -0.165705085, 0.149179742, -0.143075213, 0.087348409},
      {-0.4999999999999997, 0.33333333333328147, -0.2500000000001228, 0.20000000001730775, -0.16666666666269384,
       0.14285714088018017, -0.12499999830210337, 0.11111121985531276, -0.10000018152338583, 0.09090583984372222,
       -0.08332553122163178, 0.0769770249352951, -0.07160244085327556, 0.06621657896037143, -0.06041250646245876,
       0.05973413407024516, -0.0678661999755761, 0.06325058745836393, -0.02830340101360271});
  return fma(f * f, tail, f);
}

/// `result` where x is finite and positive, and what any logarithm gives elsewhere.
Number with_log_limits(Number x, Number result) {
  const Number not_positive = select(x.equals(0), -kInfinity, x.like(kNaN));
  return select(x > 0, select(x < kInfinity, result, x), not_positive);
}

/// Exact if the first is zero or the larger.
Pair exact_sum(Number large, Number small) {
  const Number sum = large + small;
  return {sum, small - (sum - large)};
}

Pair exact_product(Number x, Number y) {
  const Number gemm = x * y;
  return {gemm, fma(x, y, -gemm)};
}

/// Of a float64, to 64 bits: ln(1 + f) = 2 s + 2/3 s^3 + ..., where s = f / (2 + f), with the first two terms as pairs.
Pair long_log(Number x) {
  constexpr double kTwoThirdsLow = 0x1.5555555555555p-55;
  const auto [exponent, f] = split(x);
  const Number reciprocal = x.like(1) / (f + 2);
  const Number s = f * reciprocal;
  const Number s_low = fma(-s, f, fma(s, -2, f)) * reciprocal;
  const Pair square = exact_product(s, s);
  const Pair cube = exact_product(square.high, s);
  const Pair third = exact_product(cube.high, x.like(2.0 / 3));
  const Number tail =
      polynomial(square.high, {0.4000000000000226, 0.28571428570094637, 0.22222222520927445, 0.18181784273821378,
                               0.15386761741218838, 0.13256714212335655, 0.1319728844882385});
  // The slope of the series at s carries the low part of s.
  const Number of_low = s_low * fma(fma(square.high, 2, 2), square.high, 2);
  const Number lost = fma(fma(square.low, s, cube.low), 2.0 / 3, third.low + of_low);
  const Number rest = fma(cube.high, fma(square.high, tail, kTwoThirdsLow), lost);
  const Pair series = exact_sum(s + s, third.high);
  const Pair whole = exact_product(exponent, x.like(ln2));
  const Pair total = exact_sum(whole.high, series.high);
  return exact_sum(total.high, total.low + series.low + fma(exponent, ln2_low(x), whole.low) + rest);
}

/// Both are so nearly exact that a power which the dtype holds, such as 10^3, comes out exactly.
Number wide_power(Number base, Number y) {
  const Pair logarithm = long_log(base);
  const Pair gemm = exact_product(with_log_limits(base, logarithm.high), y);
  return exp_of_pair({gemm.high, fma(logarithm.low, y, gemm.low)});
}

Number narrow_power(Number base, Number y) {
  const auto [exponent, fraction] = split(base);
  const Number f = fraction.cast(DType::Float64);
  const Number slope =
      polynomial(f, {1.4426950409394435, -0.7213475252091748, 0.4808983206622785, -0.3606728008906254,
                     0.2885406487464894, -0.24050417039495336, 0.20609613049935263, -0.1790468536234731,
                     0.15900265248745038, -0.15698399171585717, 0.15485421807887462, -0.08633986647272941});
  return narrow_exp2(fma(f, slope, with_log_limits(base, exponent).cast(DType::Float64)) * y.cast(DType::Float64));
}

/// ln(1 + near) or, where 1 is nothing beside `x`, ln(2 x).
Number inverse_hyperbolic(Number x, Number near) {
  const Number is_huge = x > x.either(0x1p24, 0x1p53);
  return log1p(select(is_huge, x, near)) + select(is_huge, ln2, x.like(0));
}

}  // namespace

Number log(Number x) {
  const auto [exponent, fraction] = split(x);
  return with_log_limits(x, fma(exponent, ln2, small_log1p(fraction)));
}

Number log2(Number x) {
  const auto [exponent, fraction] = split(x);
  return with_log_limits(x, fma(small_log1p(fraction), log2e, exponent));
}

Number log10(Number x) {
  constexpr double kOfTwo = 0x1.34413509f79ffp-2;
  const double low = x.either(kOfTwo - static_cast<float>(kOfTwo), -0x1.9dc1da994fd21p-59);
  const auto [exponent, fraction] = split(x);
  return with_log_limits(x, fma(exponent, kOfTwo, fma(exponent, low, small_log1p(fraction) * log10e)));
}

/// The logarithm of the rounded sum, corrected to first order for what the sum lost.
Number log1p(Number x) {
  const Number sum = x + 1;
  const auto [exponent, fraction] = split(sum);
  const Number result = fma(exponent, ln2, small_log1p(fraction) + (x - (sum - 1)) / sum);
  return select(x.equals(0), x, with_log_limits(sum, result));
}

Number asinh(Number x) {
  const Number a = abs(x);
  return flip_sign(inverse_hyperbolic(a, a + a * a / (sqrt(fma(a, a, 1)) + 1)), sign_bit(x));
}

Number acosh(Number x) {
  const Number excess = x - 1;
  return select(x < 1, kNaN, inverse_hyperbolic(x, excess + sqrt(fma(excess, excess, excess + excess))));
}

Number atanh(Number x) {
  const Number a = abs(x);
  return flip_sign(log1p((a + a) / (x.like(1) - a)) * 0.5, sign_bit(x));
}

Number pow(Number x, Number y) {
  const Number base = abs(x);
  const Number magnitude = select(base.equals(1) | y.equals(0), 1, (x.is_wide() ? wide_power : narrow_power)(base, y));
  const Number is_whole = trunc(y).equals(y);
  const Number is_odd = is_whole & ~trunc(y * 0.5).equals(y * 0.5);
  const Number has_no_root = (x < 0) & (base < kInfinity) & ~is_whole;
  return select(has_no_root, kNaN, select(is_odd, flip_sign(magnitude, sign_bit(x)), magnitude));
}

}  // namespace fusile::cpu
