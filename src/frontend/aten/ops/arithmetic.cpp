// Arithmetic that matches eager bit for bit. Eager's kernels differ by device in what they fuse into an FMA, and in
// whether a number is rounded to a 16-bit dtype before it is used.

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// Whether a CUDA kernel receives the operand as a parameter: it is a number, or a 0-d tensor on the CPU.
bool is_host_scalar(const Call& call, int position) {
  return !call.is_tensor(position) || call.traced(position).meta.device.kind == Device::Kind::Cpu;
}

/// Whether every element is read from one address, which is what a CPU kernel calls a scalar.
bool is_uniform(const Call& call, int position) {
  if (!call.is_tensor(position)) return true;
  const TensorMeta& meta = call.traced(position).meta;
  return dot(index_of(meta.sizes), meta.layout.strides) == 0;
}

Value unrounded(const Call& call, int position) { return call.operand(position, math_dtype(call.dtype())); }

/// An operand of a sum. Only CUDA keeps a scalar's precision.
Value addend(const Call& call, int position) {
  return !call.on_cpu() && is_host_scalar(call, position) ? unrounded(call, position) : call.operand(position);
}

/// Whether eager has a kernel of its own for this second operand of a product or quotient.
bool has_scalar_factor(const Call& call) { return call.on_cpu() ? is_uniform(call, 1) : is_host_scalar(call, 1); }

Value factor(const Call& call) { return has_scalar_factor(call) ? unrounded(call, 1) : call.operand(1); }

/// CUDA divides by a scalar by multiplying with its reciprocal.
bool uses_reciprocal(const Call& call) {
  return !call.on_cpu() && has_scalar_factor(call) && call.settings().divides_by_reciprocal;
}

Value alpha_of(const Call& call) {
  return !call.on_cpu() && is_half(call.dtype()) ? unrounded(call, 2) : call.checked_operand(2);
}

/// Positions plus a number, as after a cache, are still positions. So what they look up needs no check of its index,
/// and a check would keep a GPU's attention from overlapping its products.
std::optional<Value> shifted_positions(const Call& call, Value left, Value right) {
  constexpr double kMaxShift = 0x1p31;
  constexpr int64_t kMaxPosition = int64_t{1} << 62;
  const auto* positions = left.graph()[left.id()].as<op::Iota>();
  const std::optional<double> shift = right.literal();
  if (positions == nullptr || !shift || std::abs(*shift) > kMaxShift || left.sizes() != call.sizes()) return {};
  const Range range = positions->value.range();
  // A symbolic length has no bound, but eager could not hold a tensor that long.
  const bool is_index = positions->value.kind() == Expr::Kind::Variable && positions->value.role() == Role::Dim;
  if (!is_index && (range.min < -kMaxPosition || range.max > kMaxPosition)) return {};
  return call.iota(positions->value + static_cast<int64_t>(*shift), call.sizes());
}

Value add(const Call& call, int first, int second) {
  const Value left = addend(call, first);
  const Value right = addend(call, second);
  const Value alpha = alpha_of(call);
  if (const auto positions = shifted_positions(call, left, right); positions && alpha.literal() == 1) return *positions;
  return alpha.literal() == 1 ? left + right : fma(alpha, right, left);
}

Value subtract(const Call& call, int first, int second) {
  const Value left = addend(call, first);
  const Value right = addend(call, second);
  const Value alpha = alpha_of(call);
  return alpha.literal() == 1 ? left - right : fma(-alpha, right, left);
}

Value true_divide(const Call& call) {
  if (!uses_reciprocal(call)) return call.operand(0) / factor(call);
  return call.operand(0) * (1 / call.operand(1, DType::Float64)).to(math_dtype(call.dtype()));
}

Value truncating_divide(const Call& call) {
  const Value dividend = call.operand(0);
  const Value divisor = factor(call);
  if (!is_float(call.dtype())) return dividend / divisor;
  if (uses_reciprocal(call)) return trunc(dividend * (1 / divisor));
  return trunc((dividend / divisor).to(divisor.dtype()));
}

/// Whether rounding the quotient down differs from truncating it, given the remainder that truncation leaves.
Value truncated_upwards(Value rest, Value divisor) { return (rest != 0) & ((rest < 0) ^ (divisor < 0)); }

/// Python's algorithm: `floor(a / b)` is one too high when the quotient rounds up to a whole number.
Value floor_divide_floats(const Call& call) {
  const Value dividend = call.operand(0);
  const Value divisor = factor(call);
  // For 16-bit floats, the CPU rounds at every step or at none, and CUDA from the floor on.
  const DType early = call.on_cpu() ? divisor.dtype() : math_dtype(call.dtype());
  const DType late = call.on_cpu() ? divisor.dtype() : call.dtype();
  const auto divide = [&](Value x) { return (uses_reciprocal(call) ? x * (1 / divisor) : x / divisor).to(early); };

  const Value rest = dividend % divisor;
  const Value truncated = divide((dividend - rest).to(early));
  const Value quotient = where(truncated_upwards(rest, divisor), (truncated - 1).to(early), truncated);
  const Value below = floor(quotient).to(late);
  const Value nearest = where(quotient - below > 0.5, below + 1, below);
  const Value plain = divide(dividend);
  return where(divisor == 0, plain, where(quotient == 0, copy_sign(quotient, plain), nearest));
}

Value floor_divide(const Call& call) {
  if (is_float(call.dtype())) return floor_divide_floats(call);
  const Value dividend = call.operand(0);
  const Value divisor = call.operand(1);
  const Value quotient = dividend / divisor;
  return where(truncated_upwards(dividend - quotient * divisor, divisor), quotient - 1, quotient);
}

Value divide(const Call& call) {
  if (!call.has(2)) return true_divide(call);
  return call.word(2) == "floor" ? floor_divide(call) : truncating_divide(call);
}

Value remainder(const Call& call) {
  const Value divisor = call.operand(1);
  const Value rest = call.operand(0) % divisor;
  return where(truncated_upwards(rest, divisor), rest + divisor, rest);
}

/// By repeated squaring, over the bits of the exponent.
Value integer_power(const Call& call) {
  const Value base = call.operand(0);
  decline_unless(call.is_tensor(1) || call.real(1) >= 0);
  const Value exponent = call.checked_operand(1);
  const int bits = 8 * byte_size(call.dtype()) - (call.dtype() == DType::UInt8 ? 0 : 1);
  Value product = call.full(1.0, call.dtype());
  Value squared = base;
  for (int bit = 0; bit < bits; ++bit, squared = square(squared)) {
    const int64_t mask = int64_t{1} << bit;
    if (call.is_tensor(1)) {
      product = where((exponent & mask) != 0, product * squared, product);
    } else if ((static_cast<int64_t>(call.real(1)) & mask) != 0) {
      product = product * squared;
    }
  }
  return call.is_tensor(1) ? where((exponent < 0) & (abs(base) != 1), 0, product) : product;
}

Value power(const Call& call) {
  if (!is_float(call.dtype())) return integer_power(call);
  const Value base = call.operand(0);
  if (call.is_tensor(1)) return pow(base, call.operand(1));

  const std::optional<double> exponent = call.operand(1, DType::Float64).literal();
  // The CPU has no special cases for float16, so nothing in between is rounded, and -0.0 and -inf have pow's roots.
  const bool general = call.on_cpu() && call.dtype() == DType::Float16;
  const Value squared = general ? square(base) : square(base).to(call.dtype());
  if (exponent == 0) return call.full(1.0, call.dtype());
  if (exponent == 1) return base;
  if (exponent == 2) return squared;
  if (exponent == 3) return squared * base;
  if (exponent == -1) return 1 / base;
  if (exponent == -2) return 1 / squared;
  if (exponent == 0.5 && !general) return sqrt(base);
  if (exponent == -0.5 && !general) return rsqrt(base);
  return pow(base, call.checked_operand(1));
}

/// Steps from the nearer end, so that weights 0 and 1 give the ends exactly.
Value lerp(const Call& call) {
  const Value start = call.operand(0);
  const Value end = call.operand(1);
  const Value weight = call.is_tensor(2) ? addend(call, 2) : unrounded(call, 2);
  const Value near_start = abs(weight) < 0.5;
  return fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end));
}

Value add_product(const Call& call) {
  const Value scale = is_float(call.dtype()) ? unrounded(call, 3) : call.checked_operand(3);
  if (scale.literal() == 1) return fma(call.operand(1), call.operand(2), call.operand(0));
  if (call.on_cpu()) return fma(scale * call.operand(1), call.operand(2), call.operand(0));
  return fma(scale, call.operand(1) * call.operand(2), call.operand(0));
}

Value add_quotient(const Call& call) {
  const Value scale = unrounded(call, 3);
  if (call.on_cpu()) return call.operand(0) + scale * call.operand(1) / call.operand(2);
  return fma(scale, call.operand(1) / call.operand(2), call.operand(0));
}

}  // namespace

Rules arithmetic_rules() {
  return {
      {"add.Tensor add.Scalar", [](const Call& call) { return add(call, 0, 1); }},
      {"sub.Tensor sub.Scalar", [](const Call& call) { return subtract(call, 0, 1); }},
      {"rsub.Tensor rsub.Scalar", [](const Call& call) { return subtract(call, 1, 0); }},
      {"mul.Tensor mul.Scalar", [](const Call& call) { return addend(call, 0) * factor(call); }},
      {"div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", divide},
      {"floor_divide floor_divide.Scalar", floor_divide},
      {"remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", remainder},
      {"fmod.Tensor fmod.Scalar", [](const Call& call) { return call.operand(0) % call.operand(1); }},
      {"reciprocal", [](const Call& call) { return 1 / call.operand(0); }},
      {"pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", power},
      {"lerp.Tensor lerp.Scalar", lerp},
      {"addcmul", add_product},
      {"prims.fma.default", [](const Call& call) { return fma(call.operand(0), call.operand(1), call.operand(2)); }},
      {"addcdiv", add_quotient},
  };
}

}  // namespace fusile::aten
