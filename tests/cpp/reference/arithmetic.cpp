#include "reference/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/error.h"

namespace fusile::reference {
namespace {

using enum ScalarOp;

// clang-format off
uint64_t integer_result(ScalarOp op, int64_t x, int64_t y) {
  if ((op == Div || op == Rem) && y == 0) throw Error("integer division by zero");
  const auto a = static_cast<uint64_t>(x);
  const auto b = static_cast<uint64_t>(y);
  switch (op) {
    case Neg: return -a;
    case Abs: return x < 0 ? -a : a;
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Div: return y == -1 ? -a : x / y;
    case Rem: return y == -1 ? 0 : x % y;
    case Min: return std::min(x, y);
    case Max: return std::max(x, y);
    case Not: return ~a;
    case And: return a & b;
    case Or: return a | b;
    case Xor: return a ^ b;
    case Shl: return a << b;
    case Shr: return x >> y;
    default: FUSILE_FAIL(info(op).name, " of integers");
  }
}

/// Rounding this to float32 gives what float32 arithmetic gives, since a double has over twice its digits.
double float_result(ScalarOp op, double x, double y) {
  switch (precise(op)) {
    case Neg: return -x;
    case Abs: return std::abs(x);
    case Add: return x + y;
    case Sub: return x - y;
    case Mul: return x * y;
    case Div: return x / y;
    case Rem: return std::fmod(x, y);
    case Min: return std::isnan(y) ? y : std::min(x, y);
    case Max: return std::isnan(y) ? y : std::max(x, y);
    case Sqrt: return std::sqrt(x);
    case Floor: return std::floor(x);
    case Ceil: return std::ceil(x);
    case Trunc: return std::trunc(x);
    case Round: return std::rint(x);
    case Rsqrt: return 1 / std::sqrt(x);
    case Exp: return std::exp(x);
    case Exp2: return std::exp2(x);
    case Expm1: return std::expm1(x);
    case Log: return std::log(x);
    case Log2: return std::log2(x);
    case Log10: return std::log10(x);
    case Log1p: return std::log1p(x);
    case Sigmoid: return 1 / (1 + std::exp(-x));
    case Erf: return std::erf(x);
    case Erfc: return std::erfc(x);
    case Sin: return std::sin(x);
    case Cos: return std::cos(x);
    case Tan: return std::tan(x);
    case Asin: return std::asin(x);
    case Acos: return std::acos(x);
    case Atan: return std::atan(x);
    case Sinh: return std::sinh(x);
    case Cosh: return std::cosh(x);
    case Tanh: return std::tanh(x);
    case Asinh: return std::asinh(x);
    case Acosh: return std::acosh(x);
    case Atanh: return std::atanh(x);
    case Pow: return std::pow(x, y);
    case Atan2: return std::atan2(x, y);
    default: FUSILE_FAIL(info(op).name, " of floats");
  }
}

uint32_t threefry(uint32_t key_low, uint32_t key_high, uint32_t counter) {
  const std::array<uint32_t, 3> key{key_low, key_high, key_low ^ key_high ^ 0x1BD11BDA};
  uint32_t x = counter + key_low;
  uint32_t y = key_high;
  for (uint32_t block = 1; block <= 5; ++block) {
    for (const int count : block % 2 == 1 ? std::array{13, 15, 26, 6} : std::array{17, 29, 16, 24}) {
      x += y;
      y = std::rotl(y, count) ^ x;
    }
    x += key[block % 3];
    y += key[(block + 1) % 3] + block;
  }
  return x;
}

template <class Number>
Number fused(const std::array<Scalar, 3>& operands) {
  const auto at = [&](int i) { return static_cast<Number>(std::get<double>(operands[i])); };
  return std::fma(at(0), at(1), at(2));
}

}  // namespace

Scalar compute(ScalarOp op, const std::array<Scalar, 3>& operands, DType from, DType to) {
  const auto& [x, y, z] = operands;
  switch (op) {
    case Copy: return x;
    case Cast: return convert(x, to);
    case Bitcast: return from_bits(to_bits(x, from), to);
    case Select: return std::get<int64_t>(x) != 0 ? y : z;
    case Eq: return int64_t{x == y};
    case Ne: return int64_t{x != y};
    case Lt: return int64_t{x < y};
    case Le: return int64_t{x <= y};
    case Threefry: return from_bits(threefry(to_bits(x, from), to_bits(y, from), to_bits(z, from)), to);
    case Fma: return to == DType::Float32 ? fused<float>(operands) : fused<double>(operands);
    default: break;
  }
  if (is_float(to)) return convert(float_result(op, std::get<double>(x), std::get<double>(y)), to);
  const uint64_t bits = integer_result(op, std::get<int64_t>(x), std::get<int64_t>(y));
  return from_bits(to == DType::Bool ? bits & 1 : bits, to);
}
// clang-format on

}  // namespace fusile::reference
