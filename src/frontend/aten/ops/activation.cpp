// Activation functions. Each is computed wide and rounded once.

#include "frontend/aten/ops/activation.h"

#include <numbers>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

auto formula(Value (*of)(Value)) {
  return [=](const Call& call) { return of(call.operand(0)); };
}

Value parameter(const Call& call, int position) { return call.operand(position, math_dtype(call.dtype())); }

Value gelu(const Call& call) {
  const Value x = call.operand(0);
  if (call.word(1) == "none") return x * normal_share(x);
  // (1 + tanh(u)) / 2 == sigmoid(2 * u), where u = sqrt(2 / pi) * (x + 0.044715 * x^3)
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * sigmoid(x * fma(square(x), kSlope * 0.044715, kSlope), allows_approximation(x));
}

/// With n = e^x * (e^x + 2), tanh(log(1 + e^x)) == n / (n + 2). That is 1 in any dtype well before x reaches the cap.
Value mish(Value x) {
  constexpr double kCap = 30;
  const Value power = exp(minimum(x, kCap));
  const Value n = power * (power + 2);
  return x * (n / (n + 2));
}

Value hard_sigmoid(Value x) { return minimum(maximum(x + 3, 0), 6) * (1.0 / 6); }

Value leaky(Value x, Value slope) { return where(x > 0, x, x * slope); }

Value elu(Value x, double alpha, double scale, double input_scale) {
  return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
}

Value celu(const Call& call) {
  const double alpha = call.real(1);
  decline_unless(alpha != 0);
  return elu(call.operand(0), alpha, 1, 1 / alpha);
}

Value softplus(const Call& call) {
  const Value x = call.operand(0);
  const Value beta = parameter(call, 1);
  return where(x * beta > parameter(call, 2), x, log1p(exp(x * beta)) * (1 / beta));
}

/// The second result, which only the CPU has, is what its backward kernel reads.
Values log_sigmoid(const Call& call) {
  const Value x = call.operand(0);
  const Value decay = exp(-abs(x));
  return {minimum(x, 0) - log1p(decay), decay};
}

Value threshold(const Call& call) {
  const Value x = call.operand(0);
  const Value limit = call.on_cpu() && is_half(x.dtype()) ? parameter(call, 1) : call.checked_operand(1);
  return where(x <= limit, call.checked_operand(2), x);
}

Value hard_shrink(const Call& call) {
  const Value x = call.operand(0);
  return where(abs(x) <= call.checked_operand(1), 0, x);
}

Value soft_shrink(const Call& call) {
  decline_unless(call.real(1) >= 0);
  const Value x = call.operand(0);
  const Value margin = call.checked_operand(1);
  return where(abs(x) <= margin, 0, where(x > 0, x - margin, x + margin));
}

Value glu(const Call& call) {
  const Value x = call.tensor(0);
  const int dim = call.dim(1, x.rank());
  const Expr half = call.sizes()[dim];
  return x.slice(dim, 0, half) * sigmoid(x.slice(dim, half, half));
}

}  // namespace

Value normal_share(Value x) {
  if (!allows_approximation(x)) return 0.5 * (1 + erf(x * (std::numbers::sqrt2 / 2)));
  // A minimax fit to the logarithm of the tail beyond |x|, which is then within 2e-8. It falls steadily, so it needs no
  // bound on x.
  const Value distance = abs(x);
  Value logarithm = fma(distance, -2.33494598e-6, 3.37377787e-5);
  for (const double next :
       {-1.61293647e-4, -1.91703992e-4, 7.12686591e-3, -5.25336154e-2, -0.459198296, -1.151106, -1.0})
    logarithm = fma(logarithm, distance, next);
  const Value tail = apply(ScalarOp::Exp2, {logarithm});
  return where(x < 0, tail, 1 - tail);
}

Rules activation_rules() {
  return {
      {"gelu", gelu},
      {"silu", formula([](Value x) { return x * sigmoid(x); })},
      {"mish", formula(mish)},
      {"hardsigmoid", formula(hard_sigmoid)},
      {"hardswish", formula([](Value x) { return x * hard_sigmoid(x); })},
      {"leaky_relu", [](const Call& call) { return leaky(call.operand(0), parameter(call, 1)); }},
      {"_prelu_kernel", [](const Call& call) { return leaky(call.operand(0), call.operand(1)); }},
      {"elu", [](const Call& call) { return elu(call.operand(0), call.real(1), call.real(2), call.real(3)); }},
      {"celu", celu},
      {"softplus", softplus},
      {"log_sigmoid_forward", log_sigmoid},
      {"threshold", threshold},
      {"hardshrink", hard_shrink},
      {"softshrink", soft_shrink},
      {"glu", glu},
  };
}

}  // namespace fusile::aten
