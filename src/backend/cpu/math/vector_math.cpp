#include "backend/cpu/math/vector_math.h"

#include <cmath>
#include <map>

#include "backend/cpu/math/elementary.h"

namespace fusile::cpu {
namespace {

/// Of positive numbers. It is exact if the dtype holds every integer up to the quotient, which may round up to one.
Number short_remainder(Number dividend, Number divisor) {
  const Number rest = fma(-trunc(dividend / divisor), divisor, dividend);
  return select(rest < 0, rest + divisor, rest);
}

/// A long quotient is taken off a fraction's worth of bits at a time, by the divisor times a power of two.
Number fmod(Number x, Number y) {
  CodeBuilder& code = *x.code;
  const int shift = x.fraction_bits();
  const Number divisor = abs(y);
  const auto is_far = [&](Number dividend) {
    return (dividend / divisor > std::ldexp(1.0, shift)) & (divisor > 0) & (dividend < kInfinity);
  };
  const Number rest = unless_any(is_far(abs(x)), short_remainder(abs(x), divisor), [&] {
    const int64_t fraction_mask = (int64_t{1} << shift) - 1;
    const Number normal = select(divisor < 1, divisor * std::ldexp(1.0, shift), divisor);
    const Reg variable = code.variable(abs(x).reg);
    code.loop(0, divide_up(2 * x.bias() + shift, shift - 1), [&](const Expr& /*step*/) {
      const Number left{&code, code.read(variable)};
      const Number multiple =
          ((normal.bits() & fraction_mask) | (left.bits() & ~fraction_mask)).as_float() * std::ldexp(1.0, 1 - shift);
      const auto shorten = [&] { return select(is_far(left), short_remainder(left, multiple), left); };
      code.write(variable, unless_any(is_far(left), left, shorten).reg);
    });
    return short_remainder({&code, code.read(variable)}, divisor);
  });
  return select(abs(x) < divisor, x, flip_sign(rest, sign_bit(x)));
}

Number rsqrt(Number x) { return x.like(1) / sqrt(x); }

}  // namespace

Reg expand_math(CodeBuilder& code, ScalarOp op, const std::vector<Reg>& operands) {
  using enum ScalarOp;
  static const std::map<ScalarOp, Number (*)(Number)> kUnary = {
      {Rsqrt, rsqrt}, {Exp, exp},   {Exp2, exp2},   {Expm1, expm1}, {Sigmoid, sigmoid}, {Erf, erf},
      {Erfc, erfc},   {Log, log},   {Log2, log2},   {Log10, log10}, {Log1p, log1p},     {Sin, sin},
      {Cos, cos},     {Tan, tan},   {Asin, asin},   {Acos, acos},   {Atan, atan},       {Sinh, sinh},
      {Cosh, cosh},   {Tanh, tanh}, {Asinh, asinh}, {Acosh, acosh}, {Atanh, atanh}};
  static const std::map<ScalarOp, Number (*)(Number, Number)> kBinary = {{Rem, fmod}, {Pow, pow}, {Atan2, atan2}};
  const Number x{&code, operands[0]};
  if (kUnary.contains(precise(op))) return kUnary.at(precise(op))(x).reg;
  return kBinary.contains(op) && is_float(x.dtype()) ? kBinary.at(op)(x, {&code, operands[1]}).reg : kNoReg;
}

}  // namespace fusile::cpu
