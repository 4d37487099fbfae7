// Comparisons, logic, bit operations, and the operators that choose between their operands.

#include <cmath>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

auto compare(ScalarOp op, int left, int right) {
  return [=](const Call& call) {
    const DType common = call.common_dtype(left, right);
    return apply(op, {call.operand(left, common), call.operand(right, common)});
  };
}

/// The operands are converted to the result's dtype, which for the logical operators is bool.
auto binary(ScalarOp op) {
  return [=](const Call& call) { return apply(op, {call.operand(0), call.operand(1)}); };
}

/// A test that only floats can pass.
auto classify(Value (*test)(Value)) {
  return [=](const Call& call) {
    const Value x = is_float8(call.tensor(0).dtype()) ? call.operand(0, DType::Float32) : call.tensor(0);
    return is_float(x.dtype()) ? test(x) : call.full(0.0, DType::Bool);
  };
}

/// A count that is negative or past the width shifts every bit out.
auto shift(ScalarOp op) {
  return [=](const Call& call) {
    const Value x = call.operand(0);
    const Value amount = call.operand(1);
    decline_unless(is_integer(x.dtype()));
    const int last_bit = 8 * byte_size(x.dtype()) - 1;
    const Value in_range = (amount >= 0) & (amount <= last_bit);
    const Value shifted = apply(op, {x, where(in_range, amount, last_bit)});
    const bool copies_sign = op == ScalarOp::Shr && x.dtype() != DType::UInt8;
    return copies_sign ? shifted : where(in_range, shifted, 0);
  };
}

/// `op` is Max for a lower bound and Min for an upper one.
Value bound(const Call& call, Value x, ScalarOp op, int position) {
  if (!call.has(position)) return x;
  const Value limit = call.bound_operand(position, op);
  const std::optional<double> known = limit.literal();
  if (!call.on_cpu() || call.is_tensor(position) || !known || std::isnan(*known)) return apply(op, {x, limit});
  // The CPU keeps the sign of a zero that meets its bound.
  return where(op == ScalarOp::Max ? x < limit : x > limit, limit, x);
}

Value clamp(const Call& call) { return bound(call, bound(call, call.operand(0), ScalarOp::Max, 1), ScalarOp::Min, 2); }

/// Whether `clamp` ignores a NaN that is its only bound depends on the release of PyTorch.
Value clamp_to_numbers(const Call& call) {
  if (call.has(1) != call.has(2)) decline_unless(!std::isnan(call.operand(call.has(1) ? 1 : 2).literal().value_or(0)));
  return clamp(call);
}

Value relu(const Call& call) {
  const Value x = call.operand(0);
  return call.on_cpu() ? where(x < 0, 0, x) : maximum(x, 0);
}

/// A minimum or maximum that prefers a number to NaN.
auto ignoring_nan(ScalarOp op) {
  return [=](const Call& call) {
    const Value x = call.operand(0);
    const Value y = call.operand(1);
    return where(is_nan(x), y, where(is_nan(y), x, apply(op, {x, y})));
  };
}

Value nan_to_num(const Call& call) {
  const Value x = call.operand(0);
  if (!is_float(x.dtype())) return x;
  const auto given_or = [&](int position, double usual) { return call.has(position) ? call.real(position) : usual; };
  const double largest = largest_finite(x.dtype());
  const Value finite = where(x == kInfinity, given_or(2, largest), where(x == -kInfinity, given_or(3, -largest), x));
  return where(is_nan(x), given_or(1, 0), finite);
}

Value heaviside(const Call& call) {
  const Value x = call.operand(0);
  return where(x == 0, call.operand(1), (x > 0).to(x.dtype()));
}

/// Keeps the elements whose column less their row is at most the diagonal (`lower`), or at least.
auto triangle(bool lower) {
  return [=](const Call& call) {
    const Shape matrix(call.sizes().end() - 2, call.sizes().end());
    const Shape index = index_of(matrix);
    const Expr diagonal = min(max(call.integer(1), -matrix[0]), matrix[1]);
    const Value height = call.narrow_iota(index[1] - index[0] - diagonal, matrix);
    return where(lower ? height <= 0 : height >= 0, call.tensor(0), 0);
  };
}

}  // namespace

Rules logic_rules() {
  using enum ScalarOp;
  return {
      {"eq.Tensor eq.Scalar", compare(Eq, 0, 1)},
      {"ne.Tensor ne.Scalar", compare(Ne, 0, 1)},
      {"lt.Tensor lt.Scalar", compare(Lt, 0, 1)},
      {"le.Tensor le.Scalar", compare(Le, 0, 1)},
      {"gt.Tensor gt.Scalar", compare(Lt, 1, 0)},
      {"ge.Tensor ge.Scalar", compare(Le, 1, 0)},
      {"isnan", classify(is_nan)},
      {"isinf", classify(is_infinite)},
      {"isposinf", classify([](Value x) { return x == kInfinity; })},
      {"isneginf", classify([](Value x) { return x == -kInfinity; })},
      {"signbit", [](const Call& call) { return sign_bit(call.tensor(0)); }},

      {"logical_not bitwise_not", [](const Call& call) { return ~call.operand(0); }},
      {"logical_and bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor", binary(And)},
      {"logical_or bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor", binary(Or)},
      {"logical_xor bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor", binary(Xor)},
      {"__lshift__.Tensor __lshift__.Scalar "
       "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor",
       shift(Shl)},
      {"__rshift__.Tensor __rshift__.Scalar "
       "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor",
       shift(Shr)},

      {"minimum", binary(Min)},
      {"maximum", binary(Max)},
      {"fmin", ignoring_nan(Min)},
      {"fmax", ignoring_nan(Max)},
      {"clamp", clamp_to_numbers},
      {"clamp.Tensor clamp_min clamp_min.Tensor hardtanh", clamp},
      {"clamp_max clamp_max.Tensor", [](const Call& call) { return bound(call, call.operand(0), Min, 1); }},
      {"relu", relu},
      {"where.self",
       [](const Call& call) { return where(call.operand(0, DType::Bool), call.operand(1), call.operand(2)); }},
      {"masked_fill.Scalar masked_fill.Tensor",
       [](const Call& call) { return where(call.operand(1, DType::Bool), call.item_operand(2), call.operand(0)); }},
      {"nan_to_num", nan_to_num},
      {"heaviside", heaviside},
      {"tril", triangle(true)},
      {"triu", triangle(false)},
  };
}

}  // namespace fusile::aten
