#pragma once

#include <initializer_list>
#include <iterator>

#include "kernel/code_builder.h"

namespace fusile::cpu {

/// A register with operators, so that a formula reads as one. A plain number takes the type of the register it meets.
struct Number {
  CodeBuilder* code;
  Reg reg;

  Number like(Number other) const { return other; }
  Number like(double value) const { return {code, code->constant(value, code->type(reg))}; }
  Number apply(ScalarOp op, auto... others) const { return {code, code->apply(op, {reg, like(others).reg...})}; }
  Number cast(DType dtype) const { return {code, code->cast(reg, dtype)}; }
  /// Between float32 and its bits.
  Number bits() const { return {code, code->bitcast(reg, DType::Int32)}; }
  Number as_float() const { return {code, code->bitcast(reg, DType::Float32)}; }

  Number operator-() const { return apply(ScalarOp::Neg); }
  Number operator+(auto other) const { return apply(ScalarOp::Add, other); }
  Number operator-(auto other) const { return apply(ScalarOp::Sub, other); }
  Number operator*(auto other) const { return apply(ScalarOp::Mul, other); }
  Number operator/(auto other) const { return apply(ScalarOp::Div, other); }
  Number operator&(auto other) const { return apply(ScalarOp::And, other); }
  Number operator^(auto other) const { return apply(ScalarOp::Xor, other); }
  Number operator<<(int count) const { return apply(ScalarOp::Shl, count); }
  Number operator>>(int count) const { return apply(ScalarOp::Shr, count); }
  Number operator<(auto other) const { return apply(ScalarOp::Lt, other); }
  Number operator>(auto other) const { return like(other) < *this; }
  Number equals(auto other) const { return apply(ScalarOp::Eq, other); }
};

inline Number abs(Number x) { return x.apply(ScalarOp::Abs); }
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

}  // namespace fusile::cpu
