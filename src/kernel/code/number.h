#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <limits>

#include "kernel/code/builder.h"

namespace fusile {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// A register with operators, so that a formula reads as one. A plain number takes the type of the register it meets.
struct Number {
  CodeBuilder* code;
  Reg reg;

  Number like(Number other) const { return other; }
  Number like(double value) const { return {code, code->constant(value, code->type(reg))}; }
  Number like(std::integral auto value) const { return {code, code->constant(int64_t{value}, code->type(reg))}; }
  Number apply(ScalarOp op, auto... others) const { return {code, code->apply(op, {reg, like(others).reg...})}; }
  Number cast(DType dtype) const { return {code, code->cast(reg, dtype)}; }
  DType dtype() const { return code->type(reg).dtype; }
  bool is_wide() const { return byte_size(dtype()) == 8; }
  /// Between a float and its bits.
  Number bits() const { return {code, code->bitcast(reg, integer_as_wide_as(dtype()))}; }
  Number as_float() const { return {code, code->bitcast(reg, is_wide() ? DType::Float64 : DType::Float32)}; }

  /// The first for float32, and the second for float64.
  template <class T>
  T either(T narrow, T wide) const {
    return is_wide() ? wide : narrow;
  }
  int fraction_bits() const { return either(23, 52); }
  int bias() const { return either(127, 1023); }
  /// Adding this to a small float rounds it to an integer, which the low bits of the sum then hold.
  double rounder() const { return either(0x1.8p23, 0x1.8p52); }

  Number operator-() const { return apply(ScalarOp::Neg); }
  Number operator+(auto other) const { return apply(ScalarOp::Add, other); }
  Number operator-(auto other) const { return apply(ScalarOp::Sub, other); }
  Number operator*(auto other) const { return apply(ScalarOp::Mul, other); }
  Number operator/(auto other) const { return apply(ScalarOp::Div, other); }
  Number operator&(auto other) const { return apply(ScalarOp::And, other); }
  Number operator|(auto other) const { return apply(ScalarOp::Or, other); }
  Number operator~() const { return apply(ScalarOp::Not); }
  Number operator^(auto other) const { return apply(ScalarOp::Xor, other); }
  Number operator<<(int count) const { return apply(ScalarOp::Shl, count); }
  Number operator>>(int count) const { return apply(ScalarOp::Shr, count); }
  Number operator<(auto other) const { return apply(ScalarOp::Lt, other); }
  Number operator>(auto other) const { return like(other) < *this; }
  Number equals(auto other) const { return apply(ScalarOp::Eq, other); }
};

inline Number abs(Number x) { return x.apply(ScalarOp::Abs); }
inline Number sqrt(Number x) { return x.apply(ScalarOp::Sqrt); }
inline Number trunc(Number x) { return x.apply(ScalarOp::Trunc); }
inline Number sign_bit(Number x) { return x.bits() & x.either(-0x1p31, -0x1p63); }
inline Number flip_sign(Number x, Number sign) { return (x.bits() ^ sign).as_float(); }
Number fma(Number x, auto factor, auto addend) { return x.apply(ScalarOp::Fma, factor, addend); }

Number select(Number condition, auto if_true, Number if_false) {
  return {condition.code,
          condition.code->apply(ScalarOp::Select, {condition.reg, if_false.like(if_true).reg, if_false.reg})};
}

/// These keep a NaN.
inline Number at_least(Number x, double bound) { return x.apply(ScalarOp::Max, bound); }
inline Number at_most(Number x, double bound) { return x.apply(ScalarOp::Min, bound); }

/// `coefficients[0] + coefficients[1] * x + ...`, by Horner's rule.
inline Number polynomial(Number x, std::initializer_list<double> coefficients) {
  auto next = std::rbegin(coefficients);
  Number sum = x.like(*next);
  while (++next != std::rend(coefficients)) sum = fma(sum, x, *next);
  return sum;
}
inline Number polynomial(Number x, std::initializer_list<double> narrow, std::initializer_list<double> wide) {
  return polynomial(x, x.either(narrow, wide));
}

/// `usual`, unless `condition` holds in some lane. Only then is `rare` computed, and gives all lanes.
inline Number unless_any(Number condition, Number usual, const std::function<Number()>& rare) {
  CodeBuilder& code = *usual.code;
  const Reg answer = code.variable(usual.reg);
  code.when(code.combine_lanes(ScalarOp::Or, condition.reg), [&] { code.write(answer, rare().reg); });
  return {&code, code.read(answer)};
}

}  // namespace fusile
