#include "graph/scalar.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>

#include "support/error.h"

namespace fusile {
namespace {

// clang-format off
// In the order of ScalarOp.
constexpr auto kScalarOps = std::to_array<ScalarOpInfo>({
    {"copy", 1, 0},   {"cast", 1, 1},    {"bitcast", 1, 0}, {"select", 3, 1},
    {"neg", 1, 1},    {"abs", 1, 1},     {"add", 2, 1},     {"sub", 2, 1},      {"mul", 2, 1},
    {"div", 2, 8},    {"fmod", 2, 40},   {"min", 2, 2},     {"max", 2, 2},
    {"eq", 2, 1},     {"ne", 2, 1},      {"lt", 2, 1},      {"le", 2, 1},
    {"not", 1, 1},    {"and", 2, 1},     {"or", 2, 1},      {"xor", 2, 1},      {"shl", 2, 1},    {"shr", 2, 1},
    {"threefry", 3, 100},
    {"fma", 3, 1},    {"sqrt", 1, 8},    {"floor", 1, 1},   {"ceil", 1, 1},     {"trunc", 1, 1},  {"rint", 1, 1},
    {"rsqrt", 1, 12}, {"exp", 1, 14},    {"exp2", 1, 12},   {"expm1", 1, 20},   {"log", 1, 22},   {"log2", 1, 22},
    {"log10", 1, 22}, {"log1p", 1, 30},  {"sigmoid", 1, 22}, {"erf", 1, 26},    {"erfc", 1, 60},
    {"sin", 1, 26},   {"cos", 1, 26},    {"tan", 1, 60},    {"asin", 1, 60},    {"acos", 1, 60},  {"atan", 1, 60},
    {"sinh", 1, 60},  {"cosh", 1, 60},   {"tanh", 1, 24},   {"asinh", 1, 60},   {"acosh", 1, 60}, {"atanh", 1, 60},
    {"pow", 2, 80},   {"atan2", 2, 80},
    {"rough_exp", 1, 8}, {"rough_sigmoid", 1, 16},
});
// clang-format on
static_assert(kScalarOps.size() == static_cast<size_t>(kLastScalarOp) + 1);

/// The fields of a 16-bit float.
struct HalfFormat {
  int fraction_bits;
  int bias;
  uint64_t infinity() const { return uint64_t{2U * bias + 1} << fraction_bits; }
};

HalfFormat format_of(DType dtype) { return dtype == DType::Float16 ? HalfFormat{10, 15} : HalfFormat{7, 127}; }

uint64_t encode(double value, HalfFormat format) {
  const uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return sign | format.infinity() | (uint64_t{1} << (format.fraction_bits - 1));
  if (std::isinf(value)) return sign | format.infinity();
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  // The significand's leading one, and any carry from rounding, add to the exponent field.
  const auto significand =
      static_cast<uint64_t>(std::rint(std::ldexp(std::abs(value), format.fraction_bits - exponent)));
  const uint64_t magnitude = (static_cast<uint64_t>(exponent + format.bias - 1) << format.fraction_bits) + significand;
  return sign | std::min(magnitude, format.infinity());
}

double decode(uint64_t bits, HalfFormat format) {
  const uint64_t magnitude = bits & 0x7fff;
  const double sign = (bits & 0x8000) != 0 ? -1 : 1;
  if (magnitude == format.infinity()) return sign * kInfinity;
  if (magnitude > format.infinity()) return std::copysign(std::numeric_limits<double>::quiet_NaN(), sign);
  const int field = std::max(static_cast<int>(magnitude >> format.fraction_bits), 1);
  const uint64_t significand = magnitude - (static_cast<uint64_t>(field - 1) << format.fraction_bits);
  return sign * std::ldexp(static_cast<double>(significand), field - format.bias - format.fraction_bits);
}

int64_t truncate(int64_t value) { return value; }
int64_t truncate(double value) {
  return std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : std::numeric_limits<int64_t>::min();
}

}  // namespace

DType integer_as_wide_as(DType dtype) {
  constexpr std::array kIntegers{DType::Int8, DType::Int16, DType::Int32, DType::Int64};
  return kIntegers[std::countr_zero(static_cast<unsigned>(byte_size(dtype)))];
}

bool is_long(ScalarOp op, DType dtype) {
  using enum ScalarOp;
  constexpr std::array kShort{Exp, Exp2, Expm1, Log, Log2, Log10, Log1p, Sigmoid, Erf, Tanh};
  const bool is_short = dtype == DType::Float32 && std::ranges::count(kShort, precise(op)) > 0;
  return is_float(dtype) && (op == Rem || op > Rsqrt) && !is_short;
}

const ScalarOpInfo& info(ScalarOp op) { return kScalarOps[static_cast<int>(op)]; }

bool is_defined_on(ScalarOp op, DType dtype) {
  using enum ScalarOp;
  if (op == Copy || op == Select) return true;
  if (op == Bitcast) return dtype != DType::Bool;
  if (is_float8(dtype)) return false;
  if (op == Cast) return true;
  if (is_half(dtype)) return false;
  if (is_comparison(op)) return true;
  if (op >= Not && op <= Xor) return !is_float(dtype);
  if (op == Shl || op == Shr) return is_integer(dtype);
  if (op == Threefry) return dtype == DType::Int32;
  return op >= Fma ? is_float(dtype) : dtype != DType::Bool;
}

Scalar convert(Scalar value, DType dtype) {
  return std::visit(
      [dtype](auto number) -> Scalar {
        if (dtype == DType::Bool) return int64_t{number != 0};
        if (dtype == DType::Float64) return static_cast<double>(number);
        if (is_float(dtype)) return from_bits(to_bits(double{static_cast<float>(number)}, dtype), dtype);
        return from_bits(truncate(number), dtype);
      },
      value);
}

uint64_t to_bits(Scalar value, DType dtype) {
  if (!is_float(dtype)) return std::get<int64_t>(value) & (~uint64_t{0} >> (64 - 8 * byte_size(dtype)));
  const double number = std::get<double>(value);
  if (is_half(dtype)) return encode(number, format_of(dtype));
  if (dtype == DType::Float32) return std::bit_cast<uint32_t>(static_cast<float>(number));
  return std::bit_cast<uint64_t>(number);
}

Scalar from_bits(uint64_t bits, DType dtype) {
  if (is_half(dtype)) return decode(bits, format_of(dtype));
  if (dtype == DType::Float32) return double{std::bit_cast<float>(static_cast<uint32_t>(bits))};
  if (dtype == DType::Float64) return std::bit_cast<double>(bits);
  if (dtype == DType::Bool) return int64_t{(bits & 0xff) != 0};
  if (dtype == DType::UInt8) return static_cast<int64_t>(bits & 0xff);
  const int spare = 64 - 8 * byte_size(dtype);
  return static_cast<int64_t>(bits << spare) >> spare;
}

Scalar identity_of(ScalarOp combine, DType dtype) {
  if (combine == ScalarOp::Add || combine == ScalarOp::Or) return convert(int64_t{0}, dtype);
  if (combine == ScalarOp::Mul) return convert(int64_t{1}, dtype);
  if (combine == ScalarOp::And) return convert(int64_t{-1}, dtype);
  FUSILE_CHECK(combine == ScalarOp::Min || combine == ScalarOp::Max, info(combine).name);
  const bool highest = combine == ScalarOp::Min;
  if (is_float(dtype)) return highest ? kInfinity : -kInfinity;
  if (dtype == DType::Bool || dtype == DType::UInt8) return convert(int64_t{highest ? 255 : 0}, dtype);
  const uint64_t sign = uint64_t{1} << (8 * byte_size(dtype) - 1);
  return from_bits(highest ? sign - 1 : sign, dtype);
}

std::string to_text(Scalar value, DType dtype) {
  if (!is_float(dtype)) return text(std::get<int64_t>(value));
  std::array<char, 32> digits{};
  return {digits.begin(), std::to_chars(digits.begin(), digits.end(), std::get<double>(value)).ptr};
}

}  // namespace fusile
