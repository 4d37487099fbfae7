#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <variant>

#include "support/dtype.h"

namespace fusile {

/// The signed one.
DType integer_as_wide_as(DType dtype);
/// The 8-bit floats do not count, since kernels see only their bits.
constexpr bool is_float(DType dtype) { return dtype >= DType::Float16 && dtype <= DType::Float64; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
/// The dtype in which eager does arithmetic on `dtype`.
constexpr DType math_dtype(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }
constexpr bool is_float8(DType dtype) { return dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::UInt8 && dtype <= DType::Int64; }

/// One element: a double for the floating-point dtypes, an integer for the others.
using Scalar = std::variant<int64_t, double>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// `value` cast to `dtype` as ScalarOp::Cast does it, and widened again.
Scalar convert(Scalar value, DType dtype);
/// The bits that hold `value` in memory, and their inverse. `value` is already exact in `dtype`.
uint64_t to_bits(Scalar value, DType dtype);
Scalar from_bits(uint64_t bits, DType dtype);
/// The shortest digits that read back as `value`.
std::string to_text(Scalar value, DType dtype);

/// What is done to each element. Unless noted, the operands and the result have one dtype.
///
/// Only Copy, Cast, Bitcast and Select touch the 16-bit floats: arithmetic on them is spelled out as widen, compute,
/// round. Floating-point operations round once, as in IEEE 754, and are never contracted. Integers wrap.
// clang-format off
enum class ScalarOp : uint8_t {
  Copy,
  Cast,     ///< As in C++, to nearest even. To or from a 16-bit float goes through float32, and to bool is `!= 0`.
  Bitcast,  ///< Between dtypes of one size, bool excepted.
  Select,   ///< (bool, if true, if false)
  // Integers and floats.
  Neg, Abs, Add, Sub, Mul,
  Div,  ///< Integers round towards zero. A zero divisor is an error on the CPU, and gives any value on a GPU.
  Rem,  ///< With the sign of the dividend, as `fmod`.
  Min,  ///< NaN if either operand is. Either zero may be returned for -0.0 and 0.0.
  Max,
  // These give bool, and take bool too. Only Ne holds for NaN.
  Eq, Ne, Lt, Le,
  // Integers and bool.
  Not, And, Or, Xor,
  // Integers. The count is within [0, bits); Shr copies the sign of a signed dtype.
  Shl, Shr,

  Threefry,  ///< int32: (key, key, counter) to random bits, the first word of Threefry-2x32-20 for (counter, 0).
  // Floats, exact.
  Fma, Sqrt, Floor, Ceil, Trunc,
  Round,  ///< to nearest even
  // Floats, within a few units in the last place.
  Rsqrt, Exp, Exp2, Expm1, Log, Log2, Log10, Log1p, Sigmoid, Erf, Erfc,
  Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh, Pow, Atan2,
  // The same, but for an error that may grow in step with the operand.
  ApproxExp, ApproxSigmoid,
};
// clang-format on

constexpr ScalarOp kLastScalarOp = ScalarOp::ApproxSigmoid;

struct ScalarOpInfo {
  std::string_view name;  ///< the C library's name for the double version, where it has one
  int arity;
  int work;  ///< roughly, in additions
};
const ScalarOpInfo& info(ScalarOp op);
/// Whether a math library's function for it is long, or has a slow path for rare arguments.
bool is_long(ScalarOp op, DType dtype);
/// The operation that may always stand in for a rough one.
constexpr ScalarOp precise(ScalarOp op) {
  return op == ScalarOp::ApproxExp ? ScalarOp::Exp : op == ScalarOp::ApproxSigmoid ? ScalarOp::Sigmoid : op;
}
constexpr bool is_comparison(ScalarOp op) { return op >= ScalarOp::Eq && op <= ScalarOp::Le; }
constexpr bool is_integer_division(ScalarOp op, DType dtype) {
  return (op == ScalarOp::Div || op == ScalarOp::Rem) && is_integer(dtype);
}

/// Whether the operation is defined on operands of that type. For Select, it is that of the alternatives.
bool is_defined_on(ScalarOp op, DType dtype);
/// The value that leaves any other unchanged under `combine`: Add, Mul, Min, Max, And or Or.
Scalar identity_of(ScalarOp combine, DType dtype);

}  // namespace fusile
