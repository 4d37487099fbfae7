#include "frontend/aten/float8.h"

#include <cmath>
#include <limits>

namespace fusile::aten {
namespace {

constexpr int kNan = 0x7f;
constexpr int kSign = 0x80;

Value shifted(Value x, int left) { return apply(left > 0 ? ScalarOp::Shl : ScalarOp::Shr, {x, std::abs(left)}); }

}  // namespace

Value from_float8(Value x) {
  const Value code = x.bitcast(DType::Int8).to(DType::Int16);
  // E5M2 is the upper byte of a float16. E4M3 has one exponent bit less, and so a bias that is smaller by 8. Its sign
  // is copied into that bit, which the mask clears. NaN then reads as 480.
  if (x.dtype() == DType::Float8E5M2) return shifted(code, 8).bitcast(DType::Float16).widened();
  const Value value = (shifted(code, 7) & ~0x4000).bitcast(DType::Float16) * 256;
  return where(abs(value) == 480, std::numeric_limits<double>::quiet_NaN(), value);
}

Value to_float8(Value x, DType dtype, bool saturates) {
  const bool has_infinity = dtype == DType::Float8E5M2;
  const int fraction_bits = has_infinity ? 2 : 3;
  const int bias = has_infinity ? 15 : 7;
  const int overflow = has_infinity ? 0x7c : kNan - static_cast<int>(saturates);
  const int dropped = 23 - fraction_bits;

  x = x.dtype() == DType::Float64 ? x.with(x.graph().before_narrowing(x.id())) : x.to(DType::Float32);
  const Value magnitude = abs(x);
  const Value bits = magnitude.bitcast(DType::Int32);
  const Value rounded = bits + ((1 << (dropped - 1)) - 1) + (shifted(bits, -dropped) & 1);
  const Value normal = minimum(shifted(rounded, -dropped) - ((127 - bias) << fraction_bits), overflow);
  const Value steps = apply(ScalarOp::Round, {magnitude * std::ldexp(1.0, bias - 1 + fraction_bits)});
  const Value finite = where(magnitude < std::ldexp(1.0, 1 - bias), steps.to(DType::Int32), normal);
  const Value sign = shifted(x.bitcast(DType::Int32), -24) & kSign;
  return (where(is_nan(x), kNan, finite) | sign).to(DType::UInt8).bitcast(dtype);
}

}  // namespace fusile::aten
