#include "backend/gpu/packed_lanes.h"

#include <cmath>
#include "support/text.h"

namespace fusile::gpu {
namespace {

std::optional<ScalarOp> op_of(const Instruction& instruction) {
  const auto* apply = std::get_if<ins::Apply>(&instruction.op);
  return apply != nullptr ? std::optional(apply->op) : std::nullopt;
}

std::string twice(double value, DType dtype) { return text(to_bits(value, dtype) * 0x10001, 'u'); }

}  // namespace

void PackedLanes::follow(Reg apply) {
  const std::optional<ScalarOp> op = op_of(at(apply));
  const Reg operand = at(apply).operands[0];
  const auto* constant = std::get_if<ins::Constant>(&at(at(apply).operands.back()).op);
  const DType dtype = at(apply).type.dtype;
  const bool shifts = op == ScalarOp::Shr;
  if (constant == nullptr || (op != ScalarOp::And && !shifts)) return;
  const int64_t number = std::get<int64_t>(constant->value);
  if (dtype == DType::Int32) {
    Field field = !shifts && fields_.contains(operand) ? fields_.at(operand) : Field{operand};
    shifts ? field.shift = number : field.mask &= number;
    fields_[apply] = field;
  } else if (bytes_.contains(operand) && (!shifts || dtype == DType::UInt8)) {
    Bytes result = bytes_.at(operand);
    result.mask = shifts ? result.mask >> number : result.mask & number;
    for (std::string& word : result.words)
      word = text('(', word, shifts ? text(" >> ", number) : "", " & ", result.mask * 0x01010101, "u)");
    bytes_[apply] = std::move(result);
  }
}

/// The conversion unit is several times slower than memory, so the integer goes into the low bits of 2**23.
std::optional<std::string> PackedLanes::widened(Reg value, int lane) const {
  const auto without_bias = [](const std::string& bits, double offset) {
    return text("(__uint_as_float(", bits, ") - ", literal(0x1p23 + offset, DType::Float32), ')');
  };
  if (fields_.contains(value) && fields_.at(value).mask >> 23 == 0)
    return without_bias(text(registers_[value][lane], " | 0x4b000000u"), 0);
  if (!bytes_.contains(value)) return {};
  const bool is_signed = at(value).type.dtype == DType::Int8;
  return without_bias(text("__byte_perm(", bytes_.at(value).words[lane / 4], is_signed ? " ^ 0x80808080u" : "",
                           ", 0x4b000000u, ", 0x7440 + lane % 4, ')'),
                      is_signed ? 128 : 0);
}

/// Likewise into the low bits of a 16-bit float, where they fit.
std::optional<std::string> PackedLanes::integer_pair(Reg value, DType to, int lane, int64_t minus) const {
  const int64_t bias = to == DType::BFloat16 ? 128 : 1024;
  const auto without_bias = [&](const std::string& bits, int64_t offset) {
    return dialect_.fma_pair(bits, twice(1, to), twice(static_cast<double>(-bias - offset - minus), to), to);
  };
  const auto one = static_cast<double>(bias);
  if (const auto bytes = bytes_.find(value); bytes != bytes_.end() && bytes->second.mask < bias) {
    const bool is_signed = at(value).type.dtype == DType::Int8 && bytes->second.mask >= 128;
    return without_bias(text("__byte_perm(", bytes->second.words[lane / 4], is_signed ? " ^ 0x80808080u" : "", ", ",
                             to_bits(one, to) >> 8, ", ", lane % 4 == 0 ? 0x4140 : 0x4342, ')'),
                        is_signed ? 128 : 0);
  }
  if (fields_.contains(value)) {
    const auto& [words, shift, mask] = fields_.at(value);
    if (mask >= 0 && mask < bias && mask << shift % 16 >> 16 == 0) {
      return without_bias(
          text("__byte_perm(", registers_[words][lane], ", ", registers_[words][lane + 1], ", ",
               shift < 16 ? 0x5410 : 0x7632, ") >> ", shift % 16, " & ", mask * 0x10001, "u | ", twice(one, to)),
          0);
    }
  }
  const std::optional<std::string> low = minus == 0 ? widened(value, lane) : std::nullopt;
  return low ? std::optional(dialect_.round_pair(*low, widened(value, lane + 1).value(), DType::Float32, to)) : low;
}

std::optional<std::string> PackedLanes::pair(Reg value, DType to, int lane) const {
  if (at(value).type.dtype != DType::Float32) return integer_pair(value, to, lane);
  const std::optional<ScalarOp> op = op_of(at(value));
  if (op != ScalarOp::Add && op != ScalarOp::Sub && op != ScalarOp::Mul) return {};
  const std::optional<std::string> left = narrow_pair(at(value).operands[0], to, lane);
  const std::optional<std::string> right = narrow_pair(at(value).operands[1], to, lane);
  if (!left || !right) return {};
  // A small, whole zero point comes off with the bias.
  const auto* constant = std::get_if<ins::Constant>(&at(at(value).operands[1]).op);
  const Instruction& widening = at(at(value).operands[0]);
  if (op == ScalarOp::Sub && constant != nullptr && op_of(widening) == ScalarOp::Cast) {
    const double zero = std::get<double>(constant->value);
    const Instruction& code = at(widening.operands[0]);
    if (zero >= 0 && zero <= 128 && zero == std::trunc(zero) && op_of(code) == ScalarOp::Cast) {
      if (auto both = integer_pair(code.operands[0], to, lane, static_cast<int64_t>(zero))) return both;
    }
  }
  if (op == ScalarOp::Mul) return dialect_.fma_pair(*left, *right, twice(-0.0, to), to);
  return dialect_.fma_pair(*right, twice(op == ScalarOp::Add ? 1 : -1, to), *left, to);
}

std::optional<std::string> PackedLanes::narrow_pair(Reg reg, DType dtype, int lane) const {
  if (const auto* constant = std::get_if<ins::Constant>(&at(reg).op)) {
    if (convert(constant->value, dtype) != constant->value) return {};
    return twice(std::get<double>(constant->value), dtype);
  }
  const bool is_splat = std::holds_alternative<ins::Splat>(at(reg).op);
  const Instruction& cast = at(is_splat ? at(reg).operands[0] : reg);
  if (op_of(cast) != ScalarOp::Cast || at(cast.operands[0]).type.dtype != dtype) return {};
  const Lanes& halves = registers_[cast.operands[0]];
  return text('(', halves[is_splat ? 0 : lane], " | (unsigned)", halves[is_splat ? 0 : lane + 1], " << 16)");
}

}  // namespace fusile::gpu
