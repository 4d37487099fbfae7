#include <cmath>

#include "backend/cpu/math/elementary.h"

namespace fusile::cpu {
namespace {

using std::numbers::ln2;
using std::numbers::log2e;

/// 2^(k - bias), from rounder + k.
Number power_of_two(Number rounded) { return (rounded.bits() << rounded.fraction_bits()).as_float(); }

/// x == n * ln(2) + rest, with |rest| <= ln(2) / 2.
struct Reduced {
  Number rounded;  ///< rounder + offset + n
  Number n;
  Number rest;
};

Reduced reduce_by_ln2(Number x, int offset) {
  const Number rounded = fma(x, log2e, x.rounder() + offset);
  const Number n = rounded - (x.rounder() + offset);
  return {rounded, n, fma(n, -ln2_low(x), fma(n, -ln2, x))};
}

/// `value * 2^n`, from rounder + 2 * bias + n. Two factors reach the subnormals and infinity, which one cannot.
/// Callers clamp n to where the factors are zero, so that a masked score of -infinity causes no slow underflow.
Number scale(Number value, Number rounded) {
  const Number half = rounded.bits() >> 1;
  return value * power_of_two(half) * power_of_two(rounded.bits() - half);
}

Number clamped_for_exp(Number x) { return at_most(at_least(x, x.either(-176, -1418)), x.either(90, 711)); }

/// (e^r - 1 - r) / r^2, for |r| <= ln(2) / 2.
Number exp_tail(Number r) {
  return polynomial(r, {0.49999997, 0.166665435, 0.0416672006, 0.00836658012, 0.00138825097},
                    {0.5000000000000006, 0.1666666666666659, 0.04166666666657645, 0.008333333333389181,
                     0.001388888893170959, 0.00019841269720142756, 2.4801505061691358e-05, 2.7557406126960905e-06,
                     2.762613401627411e-07, 2.5054373255934023e-08});
}

/// e^r, in the same range.
Number small_exp(Number r) { return fma(fma(exp_tail(r), r, 1), r, 1); }

/// With one term fewer, for float32.
Number small_narrow_exp(Number r) {
  return polynomial(r, {1, 0.999999702, 0.499991447, 0.166676402, 0.0418983884, 0.00829022937});
}

/// (e^x - 1) / 2, for x from where that is -1/2 to where it overflows. Halving keeps the power of two finite.
Number half_expm1(Number x) {
  const auto [rounded, n, r] = reduce_by_ln2(x, x.bias() - 1);
  const Number power = power_of_two(rounded);
  return fma(fma(r * r, exp_tail(r), r), power, power - 0.5);
}

/// e^|x| / 2.
Number half_exp(Number x) {
  const auto [rounded, n, r] = reduce_by_ln2(at_most(abs(x), x.either(90, 711)), 2 * x.bias() - 1);
  return scale(small_exp(r), rounded);
}

/// erf(x) = v * (3 - v^2) / 2 for a rational v(x). The cubic is flat at 1, so it hides the rounding errors of v where
/// they are largest, and lets v have a low degree.
Number narrow_erf(Number x) {
  const Number a = at_most(at_least(x, -4), 4);
  const Number square = a * a;
  const Number top =
      fma(a * square, polynomial(square, {0.0892324895, 0.00963497348, 0.000446251041, 4.50210564e-06}), a);
  const Number v = top / polynomial(square, {1.32934034, 0.310982823, 0.0337301716, 0.00211378606, 6.82581449e-05});
  return v * fma(v * v, -0.5, 1.5);
}

/// erf(a) = 1 - e^(-a * q(a)) on [0, 6]. The exponential hides the errors of q where they are largest.
Number wide_erf(Number x) {
  const Number a = at_most(abs(x), 6);
  const Number q =
      polynomial(a, {1.1283791670955126,     0.6366197723675946,      0.10277260330108816,    -0.019128446987567917,
                     -0.0002091949243127042, 0.0016962082133003494,   -0.0005901352063565486, 2.5914441956210533e-05,
                     6.439448935625664e-05,  -2.9524663576704284e-05, 3.092864654852021e-06,  3.223061425499178e-06,
                     -2.120409140179319e-06, 6.31576600021698e-07,    -4.721470906937546e-08, -4.9276723861125074e-08,
                     2.8539610826155578e-08, -9.02771254686583e-09,   1.9697625003556074e-09, -3.097608467564155e-10,
                     3.4785062476484e-11,    -2.65994722502721e-12,   1.2441069532784825e-13, -2.688308126817533e-15});
  return flip_sign(abs(half_expm1(-a * q)) * 2, sign_bit(x));
}

}  // namespace

Number exp(Number x) {
  const auto [rounded, n, r] = reduce_by_ln2(clamped_for_exp(x), 2 * x.bias());
  if (x.is_wide()) return scale(small_exp(r), rounded);
  return scale(small_narrow_exp(r), rounded);
}

Number exp_of_negative(Number x, int halvings) {
  const auto [rounded, n, r] = reduce_by_ln2(at_least(x, (halvings - x.bias()) * ln2), x.bias() - halvings);
  return small_narrow_exp(r) * power_of_two(rounded);
}

Number exp_of_pair(Pair x) {
  const Number clamped = clamped_for_exp(x.high);
  const auto [rounded, n, rest] = reduce_by_ln2(clamped, 2 * clamped.bias());
  const Number exact = fma(n, -ln2, clamped);
  const Number small = fma(n, -ln2_low(n), select(~clamped.equals(x.high), 0, x.low));
  const Number r = exact + small;
  const Number sum = exact + 1;
  return scale(sum + fma(r * r, exp_tail(r), exact - (sum - 1) + small), rounded);
}

Number narrow_exp2(Number x) {
  const Number clamped = at_most(at_least(x, -200), 200);
  const Number rounded = clamped + (x.rounder() + x.bias());
  const Number r = (clamped - (rounded - (x.rounder() + x.bias()))) * ln2;
  const Number series =
      polynomial(r, {1, 1, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320});
  return (series * power_of_two(rounded)).cast(DType::Float32);
}

Number exp2(Number x) {
  const Number clamped = at_most(at_least(x, -2 * x.bias()), x.bias() + 2);
  const Number rounded = clamped + (x.rounder() + 2 * x.bias());
  const Number r = clamped - (rounded - (x.rounder() + 2 * x.bias()));
  if (x.is_wide()) return scale(small_exp(r * ln2), rounded);
  return scale(polynomial(r, {1, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273}), rounded);
}

Number expm1(Number x) {
  const Number clamped = at_most(at_least(x, x.either(-18, -38)), x.either(89, 710));
  return select(abs(x) < x.either(0x1p-25, 0x1p-54), x, half_expm1(clamped) * 2);
}

/// With e = exp(-|x|), either 1 / (1 + e) or e / (1 + e). Both are scaled up, so that one power of two is enough for e,
/// and only the division can round to a subnormal.
Number sigmoid(Number x) {
  const int shift = x.either(32, 64);
  const double one = std::ldexp(1.0, shift);
  const auto [rounded, n, r] = reduce_by_ln2(at_least(-abs(x), x.either(-110, -753)), x.bias() + shift);
  const Number power = power_of_two(rounded);
  const Number fraction = small_exp(r);
  return select(x > 0, one, fraction * power) / fma(fraction, power, one);
}

/// Below 1 the difference of exponentials would lose digits.
Number sinh(Number x) {
  const Number a = abs(x);
  const Number square = a * a;
  const Number tail =
      polynomial(square, {0.16666716, 0.00833028387, 0.000203721818},
                 {0.16666666666666669, 0.008333333333333148, 0.00019841269841431835, 2.755731915708277e-06,
                  2.50521231351889e-08, 1.6057259874738455e-10, 7.758745940879175e-13});
  const Number half = half_exp(x);
  return flip_sign(select(a < 1, fma(a * square, tail, a), half - x.like(0.25) / half), sign_bit(x));
}

Number cosh(Number x) {
  const Number half = half_exp(x);
  return at_least(half + x.like(0.25) / half, 1);
}

/// (e^2x - 1) / (e^2x + 1).
Number tanh(Number x) {
  const Number half = half_expm1(at_most(abs(x), x.either(10, 20)) * 2);
  return flip_sign(half / (half + 1), sign_bit(x));
}

Number erf(Number x) { return x.is_wide() ? wide_erf(x) : narrow_erf(x); }

/// erfc(a) = e^(-a^2) * p(q) / (a + k), where q = (a - k) / (a + k), up to where that underflows. The square is exact.
Number erfc(Number x) {
  const Number a = at_most(abs(x), x.either(10.1, 27.3));
  const double k = x.either(2, 4);
  const Number reciprocal = x.like(1) / (a + k);
  const Number q = fma(a + a, reciprocal, -1);
  const Number p =
      polynomial(q,
                 {1.02158271, -0.687160925, 0.27947152, -0.0364358955, -0.0215028196, 0.00643518792, 0.00304292728,
                  -0.000726321106, -0.000529155441, -4.68193844e-05},
                 {1.095995661000491,       -0.9765487290808824,     0.7732087022652409,    -0.540853831313188,
                  0.3308515878777905,      -0.17401093724147648,    0.07638151491423502,   -0.026370053316622413,
                  0.006112055601836322,    -0.00028095907104833687, -0.000455052356801529, 0.00017681391763874063,
                  -3.6363292302082216e-06, -1.886465372980183e-05,  4.696760521516031e-06, 1.4324907384404522e-06,
                  -8.485435274644158e-07,  -8.687429324729485e-08,  1.243575174450708e-07, 9.616553209800232e-09,
                  -1.384150635982773e-08,  -2.7671224732151397e-09});
  const Number rough = p * reciprocal;
  const Number quotient = fma(fma(-rough, a, fma(rough, -k, p)), reciprocal, rough);
  const Number square = a * a;
  const auto [rounded, n, rest] = reduce_by_ln2(-square, 2 * x.bias());
  const Number r = rest - fma(a, a, -square);
  const Number tail = scale(fma(fma(r * r, exp_tail(r), r), quotient, quotient), rounded);
  return select(a < x.either(0x1p-26, 0x1p-55), 1, select(x < 0, x.like(2) - tail, tail));
}

}  // namespace fusile::cpu
