// Random numbers. An element is a function of a seed and of its position in row-major order, so it depends on no
// layout, schedule or number of threads. python/fusile/_frontend/random.py traces PyTorch's operators as these.

#include <cmath>
#include <numbers>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

constexpr int kWords = 4;

/// 32 random bits for each element, which has kWords independent ones. Argument 0 is the seed.
Value word(const Call& call, int number) {
  const Value seed = call.tensor(0).reshape({});
  const Expr position = flatten_index(index_of(call.sizes()), call.sizes());
  // Each word, and each run of 2^32 elements, has a key of its own.
  const Value stream = call.iota(kWords * floor_div(position, int64_t{1} << 32) + number, call.sizes());
  const Value high_key = apply(ScalarOp::Shr, {seed, 32}).to(DType::Int32) + stream.to(DType::Int32);
  return apply(ScalarOp::Threefry,
               {seed.to(DType::Int32), high_key, call.iota(position, call.sizes()).to(DType::Int32)});
}

/// An integer of so many random bits, up to 63. It takes words `2 * draw` and, for more than 31 bits, the next.
Value bits(const Call& call, int count, int draw) {
  const auto mask = static_cast<int64_t>((uint64_t{1} << count) - 1);
  const Value low = word(call, 2 * draw);
  if (count < 32) return low & mask;
  return (apply(ScalarOp::Shl, {word(call, 2 * draw + 1).to(DType::Int64), 32}) ^ low.to(DType::Int64)) & mask;
}

/// In [0, 1), and exact in `dtype`, so that rounding never makes it 1.
Value unit(const Call& call, DType dtype, int draw = 0) {
  const int digits = dtype == DType::Float64 ? 53 : dtype == DType::Float32 ? 24 : dtype == DType::Float16 ? 11 : 8;
  return bits(call, digits, draw).to(math_dtype(dtype)) * std::ldexp(1.0, -digits);
}

Value uniform(const Call& call) {
  const double low = call.real(4);
  const double high = call.real(5);
  if (low == 0 && high == 1) return unit(call, call.dtype());
  const Value x = fma(unit(call, math_dtype(call.dtype())), high - low, low).to(call.dtype());
  return where(x == call.full(high, call.dtype()), low, x);
}

/// By the transform of Box and Muller.
Value normal(const Call& call) {
  const DType dtype = math_dtype(call.dtype());
  const Value radius = sqrt(-2 * log(1 - unit(call, dtype, 0)));
  return fma(radius * apply(ScalarOp::Cos, {2 * std::numbers::pi * unit(call, dtype, 1)}), call.real(5), call.real(4));
}

/// The remainder favours small values by at most the span over 2^63.
Value integer(const Call& call) {
  const Expr span = call.integer(5) - call.integer(4);
  call.tensor(0).require_at_most(1, span, "the range of the random integers is empty");
  return bits(call, 63, 0) % call.iota(span, {}) + call.iota(call.integer(4), {});
}

}  // namespace

Rules random_rules() {
  return {{"fusile.uniform.default", uniform}, {"fusile.normal.default", normal}, {"fusile.integer.default", integer}};
}

}  // namespace fusile::aten
