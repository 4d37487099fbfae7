// Rounding, signs and the functions of the C library.

#include <cmath>
#include <limits>
#include <numbers>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

auto unary(ScalarOp op) {
  return [=](const Call& call) { return apply(op, {call.operand(0)}); };
}

/// Integers are whole already.
auto rounding(ScalarOp op) {
  return [=](const Call& call) { return is_float(call.dtype()) ? apply(op, {call.operand(0)}) : call.operand(0); };
}

Value round_to_decimals(const Call& call) {
  decline_unless(is_float(call.dtype()));
  const double decimals = call.real(1);
  // CUDA rounds the power of ten, and the scaled value, to a 16-bit dtype.
  const DType steps = call.on_cpu() ? math_dtype(call.dtype()) : call.dtype();
  const Value scale = call.full(std::pow(10.0, std::abs(decimals)), steps);
  const auto nearest = [&](Value x) { return apply(ScalarOp::Round, {x.to(steps)}); };
  return decimals < 0 ? nearest(call.operand(0) / scale) * scale : nearest(call.operand(0) * scale) / scale;
}

Value fraction(const Call& call) { return call.operand(0) - trunc(call.operand(0)); }

Value sign(const Call& call) {
  const Value x = call.operand(0).widened();
  return x.dtype() == DType::Bool ? x : (x > 0).to(x.dtype()) - (x < 0).to(x.dtype());
}

Value sinc(const Call& call) {
  const Value angle = call.operand(0) * std::numbers::pi;
  return where(angle == 0, 1, apply(ScalarOp::Sin, {angle}) / angle);
}

Value logit(const Call& call) {
  Value x = call.operand(0).widened();
  if (call.has(1) && call.real(1) >= 0) {
    call.checked_operand(1);
    const Value low = call.operand(1, x.dtype());
    x = where(x < low, low, where(x > 1 - low, 1 - low, x));
  }
  return log(x / (1 - x));
}

/// `x * logarithm(y)`, and 0 where `x` is, unless `y` is NaN.
auto times_logarithm(ScalarOp logarithm) {
  return [=](const Call& call) {
    const Value x = call.operand(0);
    const Value y = call.operand(1);
    return where((x == 0) & ~is_nan(y), 0, x * apply(logarithm, {y}));
  };
}

/// `power` is Exp or Exp2, and `scale` turns a natural logarithm into its inverse.
auto log_add(ScalarOp power, double scale) {
  return [=](const Call& call) {
    const Value x = call.operand(0);
    const Value y = call.operand(1);
    return where(is_infinite(x) & (x == y), x, fma(log1p(apply(power, {-abs(x - y)})), scale, maximum(x, y)));
  };
}

/// Scaled by the longer side, so that the squares neither overflow nor vanish.
Value hypotenuse(const Call& call) {
  const Value x = abs(call.operand(0));
  const Value y = abs(call.operand(1));
  const Value longer = maximum(x, y);
  const Value ratio = minimum(x, y) / longer;
  const Value length = where(longer == 0, 0, longer * sqrt(fma(ratio, ratio, 1)));
  return where(is_infinite(x) | is_infinite(y), std::numeric_limits<double>::infinity(), length);
}

}  // namespace

Rules math_rules() {
  using enum ScalarOp;
  using std::numbers::pi;
  return {
      {"neg", unary(Neg)},
      {"abs", unary(Abs)},
      {"sign sgn", sign},
      {"copysign.Tensor copysign.Scalar", [](const Call& call) { return copy_sign(call.operand(0), call.operand(1)); }},
      {"floor", rounding(Floor)},
      {"ceil", rounding(Ceil)},
      {"trunc", rounding(Trunc)},
      {"round", rounding(Round)},
      {"round.decimals", round_to_decimals},
      {"frac", fraction},
      {"sqrt", unary(Sqrt)},
      {"rsqrt", unary(Rsqrt)},
      {"hypot", hypotenuse},
      {"exp", unary(Exp)},
      {"exp2", unary(Exp2)},
      {"expm1", unary(Expm1)},
      {"log", unary(Log)},
      {"log2", unary(Log2)},
      {"log10", unary(Log10)},
      {"log1p", unary(Log1p)},
      {"logaddexp", log_add(Exp, 1)},
      {"logaddexp2", log_add(Exp2, std::numbers::log2e)},
      {"xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", times_logarithm(Log)},
      {"special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar", times_logarithm(Log1p)},
      {"sigmoid", [](const Call& call) { return sigmoid(call.operand(0)); }},
      {"logit", logit},
      {"erf", unary(Erf)},
      {"erfc", unary(Erfc)},
      {"sin", unary(Sin)},
      {"cos", unary(Cos)},
      {"tan", unary(Tan)},
      {"sinc", sinc},
      {"asin", unary(Asin)},
      {"acos", unary(Acos)},
      {"atan", unary(Atan)},
      {"atan2",
       [](const Call& call) {
         return apply(Atan2, {call.operand(0), call.operand(1)});
       }},
      {"sinh", unary(Sinh)},
      {"cosh", unary(Cosh)},
      {"tanh", unary(Tanh)},
      {"asinh", unary(Asinh)},
      {"acosh", unary(Acosh)},
      {"atanh", unary(Atanh)},
      {"deg2rad", [](const Call& call) { return call.operand(0) * (pi / 180); }},
      {"rad2deg", [](const Call& call) { return call.operand(0) * (180 / pi); }},
  };
}

}  // namespace fusile::aten
