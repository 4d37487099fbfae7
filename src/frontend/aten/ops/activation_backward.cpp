// The gradients of activation functions. Argument 0 is the gradient of the result. Eager's kernels differ by device in
// which side of a comparison they give to a NaN.

#include <numbers>

#include "frontend/aten/ops/activation.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// `of` takes the gradient and argument 1: the function's operand or its result.
auto gradient_formula(Value (*of)(Value gradient, Value x)) {
  return [=](const Call& call) { return of(call.operand(0), call.operand(1)); };
}

Value gelu_backward(const Call& call) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  const Value x = call.operand(1);
  if (call.word(2) == "none") {
    const Value density = exp(square(x) * -0.5, allows_approximation(x)) * (inv_sqrtpi / sqrt2);
    return call.operand(0) * fma(x, density, normal_share(x));
  }
  // The function is x * sigmoid(u), where u = kSlope * (x + kCubic * x^3).
  constexpr double kSlope = 2 * sqrt2 * inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  const Value gate = sigmoid(x * fma(square(x), kSlope * kCubic, kSlope), allows_approximation(x));
  return call.operand(0) * fma(x * gate * (1 - gate), fma(square(x), 3 * kSlope * kCubic, kSlope), gate);
}

Value silu_backward(Value gradient, Value x) { return gradient * sigmoid(x) * fma(x, 1 - sigmoid(x), 1); }

Value mish_backward(Value gradient, Value x) {
  const Value gate = tanh(log1p(exp(x)));
  return gradient * fma(x * sigmoid(x), 1 - square(gate), gate);
}

Value hard_sigmoid_backward(Value gradient, Value x) { return where(abs(x) < 3, gradient * (1.0 / 6), 0); }

Value hard_swish_backward(const Call& call) {
  const Value gradient = call.operand(0);
  const Value x = call.operand(1);
  return where(x <= -3, 0, where(call.on_cpu() ? ~(x >= 3) : x < 3, gradient * (x / 3 + 0.5), gradient));
}

Value log_sigmoid_backward(Value gradient, Value x) { return gradient * sigmoid(-x); }

Value threshold_backward(const Call& call) {
  const Value limit =
      call.on_cpu() && is_half(call.dtype()) ? call.operand(2, DType::Float32) : call.checked_operand(2);
  return where(call.operand(1) <= limit, 0, call.operand(0));
}

Value hard_tanh_backward(const Call& call) {
  const Value x = call.operand(1);
  if (call.on_cpu()) return where((x > call.real(2)) & (x < call.real(3)), call.operand(0), 0);
  return where((x <= call.real(2)) | (x >= call.real(3)), 0, call.operand(0));
}

Value shrink_backward(const Call& call) {
  const Value magnitude = abs(call.operand(1));
  const Value margin = call.checked_operand(2);
  return call.on_cpu() ? where(magnitude > margin, call.operand(0), 0) : where(magnitude <= margin, 0, call.operand(0));
}

Value leaky_relu_backward(const Call& call) {
  decline_unless(!call.flag(3) || call.real(2) >= 0);  // the result would not tell the operand's sign
  return where(call.operand(1) > 0, call.operand(0), call.operand(0) * call.real(2));
}

Values prelu_backward(const Call& call) {
  const Value gradient = call.operand(0);
  const Value x = call.operand(1);
  return {where(x > 0, gradient, gradient * call.operand(2)), where(x > 0, 0, gradient * x)};
}

Value elu_backward(const Call& call) {
  const bool is_result = call.flag(4);
  decline_unless(!is_result || call.real(1) >= 0);  // the result would not tell the operand's sign
  const Value x = call.operand(5);
  const double depth = call.real(1) * call.real(2);
  const double input_scale = call.real(3);
  const Value below_zero = input_scale * (is_result ? x + depth : exp(x * input_scale) * depth);
  return call.operand(0) * where(call.on_cpu() ? ~(x > 0) : x <= 0, below_zero, call.real(2));
}

Value softplus_backward(const Call& call) {
  const Value scaled = call.operand(1) * call.real(2);
  return where(scaled > call.real(3), call.operand(0), call.operand(0) * sigmoid(scaled));
}

Value glu_backward(const Call& call) {
  const Value gradient = call.operand(0);
  const Value x = call.operand(1);
  const int dim = call.dim(2, x.rank());
  const Expr half = gradient.size(dim);
  const Value gate = sigmoid(x.slice(dim, half, half));
  return cat({gradient * gate, (1 - gate) * gate * x.slice(dim, 0, half) * gradient}, dim);
}

Value dropout_backward(const Call& call) { return call.operand(0) * call.operand(1) * call.real(2); }

}  // namespace

Rules activation_backward_rules() {
  return {
      {"tanh_backward", gradient_formula([](Value gradient, Value y) { return gradient * fma(-y, y, 1); })},
      {"sigmoid_backward", gradient_formula([](Value gradient, Value y) { return gradient * (1 - y) * y; })},
      {"gelu_backward", gelu_backward},
      {"silu_backward", gradient_formula(silu_backward)},
      {"mish_backward", gradient_formula(mish_backward)},
      {"hardsigmoid_backward", gradient_formula(hard_sigmoid_backward)},
      {"hardswish_backward", hard_swish_backward},
      {"log_sigmoid_backward", gradient_formula(log_sigmoid_backward)},
      {"threshold_backward", threshold_backward},
      {"hardtanh_backward", hard_tanh_backward},
      {"hardshrink_backward softshrink_backward", shrink_backward},
      {"leaky_relu_backward", leaky_relu_backward},
      {"_prelu_kernel_backward", prelu_backward},
      {"elu_backward", elu_backward},
      {"softplus_backward", softplus_backward},
      {"glu_backward", glu_backward},
      {"native_dropout_backward", dropout_backward},
  };
}

}  // namespace fusile::aten
