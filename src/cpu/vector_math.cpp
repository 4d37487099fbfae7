// The coefficients minimise the largest relative error over the stated range (by Lawson's iteration).
#include "cpu/vector_math.h"

#include <limits>
#include <map>
#include <numbers>

#include "cpu/number.h"

namespace fusile::cpu {
namespace {

using std::numbers::inv_pi;
using std::numbers::ln2;
using std::numbers::log10e;
using std::numbers::log2e;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
/// Adding this to a small float32 rounds it to an integer, which the low bits of the sum then hold.
constexpr double kRounder = 0x1.8p23;
constexpr int kBias = 127;
constexpr int kFractionBits = 23;

/// What rounding `value` to float32 loses.
constexpr double low_part(double value) { return value - static_cast<float>(value); }

Number sign_bit(Number x) { return x.bits() & -0x1p31; }
Number flip_sign(Number x, Number sign) { return (x.bits() ^ sign).as_float(); }
/// 2^(k - kBias), from kRounder + k.
Number power_of_two(Number rounded) { return (rounded.bits() << kFractionBits).as_float(); }

/// x == n * ln(2) + rest, with |rest| <= ln(2) / 2.
struct Reduced {
  Number rounded;  ///< kRounder + offset + n
  Number rest;
};

Reduced reduce_by_ln2(Number x, int offset) {
  const Number rounded = fma(x, log2e, kRounder + offset);
  const Number n = rounded - (kRounder + offset);
  return {rounded, fma(n, -low_part(ln2), fma(n, -ln2, x))};
}

/// `value * 2^n`, from kRounder + 2 * kBias + n. Two factors reach the subnormals and infinity, which one cannot.
/// Callers clamp n to where the factors are zero, so that a masked score of -infinity causes no slow underflow.
Number scale(Number value, Number rounded) {
  const Number half = rounded.bits() >> 1;
  return value * power_of_two(half) * power_of_two(rounded.bits() - half);
}

Number exp(Number x) {
  const auto [rounded, r] = reduce_by_ln2(at_most(at_least(x, -176), 89), 2 * kBias);
  return scale(polynomial(r, {1, 0.999999702, 0.499991447, 0.166676402, 0.0418983884, 0.00829022937}), rounded);
}

Number exp2(Number x) {
  const Number clamped = at_most(at_least(x, -254), 129);
  const Number rounded = clamped + (kRounder + 2 * kBias);
  const Number r = clamped - (rounded - (kRounder + 2 * kBias));
  return scale(polynomial(r, {1, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273}), rounded);
}

/// (e^r - 1 - r) / r^2, for |r| <= ln(2) / 2.
Number exp_tail(Number r) {
  return polynomial(r, {0.49999997, 0.166665435, 0.0416672006, 0.00836658012, 0.00138825097});
}

/// (e^x - 1) / 2, for x in [-18, 89]. Halving keeps the power of two finite.
Number half_expm1(Number x) {
  const auto [rounded, r] = reduce_by_ln2(x, kBias - 1);
  const Number power = power_of_two(rounded);
  return fma(fma(r * r, exp_tail(r), r), power, power - 0.5);
}

Number expm1(Number x) { return select(abs(x) < 0x1p-25, x, half_expm1(at_most(at_least(x, -18), 89)) * 2); }

/// (e^2x - 1) / (e^2x + 1).
Number tanh(Number x) {
  const Number half = half_expm1(at_most(abs(x), 10) * 2);
  return flip_sign(half / (half + 1), sign_bit(x));
}

/// With e = exp(-|x|), either 1 / (1 + e) or e / (1 + e). Both are scaled by 2^32, so that one power of two is enough
/// for e, and only the division can round to a subnormal.
Number sigmoid(Number x) {
  const auto [rounded, r] = reduce_by_ln2(at_least(-abs(x), -110), kBias + 32);
  const Number power = power_of_two(rounded);
  const Number fraction = fma(fma(exp_tail(r), r, 1), r, 1);
  return select(x > 0, 0x1p32, fraction * power) / fma(fraction, power, 0x1p32);
}

/// erf(x) = v * (3 - v^2) / 2 for a rational v(x). The cubic is flat at 1, so it hides the rounding errors of v where
/// they are largest, and lets v have a low degree.
Number erf(Number x) {
  const Number a = at_most(at_least(x, -4), 4);
  const Number square = a * a;
  const Number top =
      fma(a * square, polynomial(square, {0.0892324895, 0.00963497348, 0.000446251041, 4.50210564e-06}), a);
  const Number v = top / polynomial(square, {1.32934034, 0.310982823, 0.0337301716, 0.00211378606, 6.82581449e-05});
  return v * fma(v * v, -0.5, 1.5);
}

/// ln(x) == exponent * ln(2) + rest, with |rest| <= ln(2) / 2, for a finite x > 0.
struct Logarithm {
  Number exponent;
  Number rest;
};

Logarithm split_logarithm(Number x) {
  constexpr int kSqrtHalfBits = 0x3f3504f3;
  const Number bits = select(x < 0x1p-126, (x * 0x1p23).bits() - (23 << kFractionBits), x.bits());
  const Number exponent = (bits - kSqrtHalfBits) >> kFractionBits;
  const Number f = (bits - (exponent << kFractionBits)).as_float() - 1;
  const Number tail = polynomial(
      f, {-0.499999911, 0.333339512, -0.250017554, 0.199620724, -0.165705085, 0.149179742, -0.143075213, 0.087348409});
  return {exponent.cast(DType::Float32), fma(f * f, tail, f)};
}

/// `result` where x is finite and positive, and what any logarithm gives elsewhere.
Number with_log_limits(Number x, Number result) {
  const Number not_positive = select(x.equals(0), -kInfinity, x.like(kNaN));
  return select(x > 0, select(x < kInfinity, result, x), not_positive);
}

Number log(Number x) {
  const auto [exponent, rest] = split_logarithm(x);
  return with_log_limits(x, fma(exponent, ln2, rest));
}

Number log2(Number x) {
  const auto [exponent, rest] = split_logarithm(x);
  return with_log_limits(x, fma(rest, log2e, exponent));
}

Number log10(Number x) {
  const auto [exponent, rest] = split_logarithm(x);
  return with_log_limits(x, fma(exponent, ln2 * log10e, fma(exponent, low_part(ln2 * log10e), rest * log10e)));
}

/// The logarithm of the rounded sum, corrected to first order for what the sum lost.
Number log1p(Number x) {
  const Number sum = x + 1;
  const auto [exponent, rest] = split_logarithm(sum);
  const Number result = fma(exponent, ln2, rest + (x - (sum - 1)) / sum);
  return select(x.equals(0), x, with_log_limits(sum, result));
}

/// sin(a - n * pi), with pi in three parts so that the difference keeps its precision.
Number sin_of_difference(Number a, Number n) {
  const Number r = fma(n, 0x1.ee59dap-49, fma(n, 0x1.777a5cp-24, fma(n, -0x1.921fb6p+1, a)));
  const Number square = r * r;
  const Number tail = polynomial(square, {-0.166666582, 0.00833303202, -0.000198069683, 2.59974172e-06});
  return at_most(at_least(fma(r * square, tail, r), -1), 1);
}

/// `result`, except in the rare lanes that are too large for `sin_of_difference`. Those get the C library's answer.
Number with_huge_angles(ScalarOp op, Number x, Number result) {
  CodeBuilder& code = *x.code;
  const Number huge = abs(x) > 0x1p18;
  const Reg answer = code.variable(result.reg);
  code.when(code.combine_lanes(ScalarOp::Or, huge.reg), [&] {
    const Number exact{&code, code.append({ins::Apply{op}, code.type(x.reg), {x.reg}})};
    code.write(answer, select(huge, exact, result).reg);
  });
  return {&code, code.read(answer)};
}

Number sin(Number x) {
  const Number rounded = fma(abs(x), inv_pi, kRounder);
  const Number sign = sign_bit(x) ^ (rounded.bits() << 31);
  return with_huge_angles(ScalarOp::Sin, x, flip_sign(sin_of_difference(abs(x), rounded - kRounder), sign));
}

/// cos(x) = (-1)^k * sin(x - (k - 1/2) * pi).
Number cos(Number x) {
  const Number rounded = fma(abs(x), inv_pi, 0.5) + kRounder;
  const Number sine = sin_of_difference(abs(x), rounded - kRounder - 0.5);
  // Small angles give exactly 1, which the polynomial may miss by a rounding.
  const Number cosine = select(abs(x) < 0x1p-12, 1, flip_sign(sine, rounded.bits() << 31));
  return with_huge_angles(ScalarOp::Cos, x, cosine);
}

}  // namespace

Reg expand_math(CodeBuilder& code, ScalarOp op, const std::vector<Reg>& operands) {
  using enum ScalarOp;
  static const std::map<ScalarOp, Number (*)(Number)> kFloat32Functions = {
      {Exp, exp}, {Exp2, exp2}, {Expm1, expm1}, {Tanh, tanh},   {Sigmoid, sigmoid}, {Erf, erf},
      {Log, log}, {Log2, log2}, {Log10, log10}, {Log1p, log1p}, {Sin, sin},         {Cos, cos}};
  const Number x{&code, operands[0]};
  if (code.type(x.reg).dtype == DType::Float32 && kFloat32Functions.contains(precise(op))) {
    return kFloat32Functions.at(precise(op))(x).reg;
  }
  // The C library has none of these.
  if (op == RoughExp) return x.apply(Exp).reg;
  if (op == Rsqrt) return (x.like(1) / x.apply(Sqrt)).reg;
  if (precise(op) == Sigmoid) return (x.like(1) / ((-x).apply(Exp) + 1)).reg;
  return kNoReg;
}

}  // namespace fusile::cpu
