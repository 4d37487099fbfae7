#include "backend/gpu/packed_lanes.h"

#include "support/text.h"

namespace fusile::gpu {
namespace {

std::optional<ScalarOp> op_of(const Instruction& instruction) {
  const auto* apply = std::get_if<ins::Apply>(&instruction.op);
  return apply != nullptr ? std::optional(apply->op) : std::nullopt;
}

constexpr DType kPaired = DType::BFloat16;

std::string twice(double value) { return text(to_bits(value, kPaired) * 0x10001, 'u'); }

}  // namespace

void PackedLanes::follow(Reg apply) {
  const std::optional<ScalarOp> op = op_of(at(apply));
  const std::vector<Reg>& operands = at(apply).operands;
  const auto* constant = std::get_if<ins::Constant>(&at(operands.back()).op);
  const bool shifts = op == ScalarOp::Shr && at(apply).type.dtype == DType::UInt8;
  if (!bytes_.contains(operands[0]) || constant == nullptr || (op != ScalarOp::And && !shifts)) return;
  const int64_t number = std::get<int64_t>(constant->value);
  Bytes result = bytes_.at(operands[0]);
  result.mask = shifts ? result.mask >> number : result.mask & number;
  for (std::string& word : result.words)
    word = text('(', word, shifts ? text(" >> ", number) : "", " & ", result.mask * 0x01010101, "u)");
  bytes_[apply] = std::move(result);
}

/// The conversion unit is several times slower than memory, so the byte goes into the low bits of 2**23.
std::optional<std::string> PackedLanes::widened(Reg bytes, int lane) const {
  if (!bytes_.contains(bytes)) return {};
  const bool is_signed = at(bytes).type.dtype == DType::Int8;
  return text("(__uint_as_float(__byte_perm(", bytes_.at(bytes).words[lane / 4], is_signed ? " ^ 0x80808080u" : "",
              ", 0x4b000000u, ", 0x7440 + lane % 4, ")) - ", literal(0x1p23 + (is_signed ? 128 : 0), DType::Float32),
              ')');
}

std::optional<std::string> PackedLanes::pair(Reg value, DType to, int lane) const {
  if (const auto bytes = bytes_.find(value); bytes != bytes_.end()) {
    if (to != kPaired || bytes->second.mask >= 128)
      return dialect_.round_pair(widened(value, lane).value(), widened(value, lane + 1).value(), DType::Float32, to);
    const std::string biased = text("__byte_perm(", bytes->second.words[lane / 4], ", ", to_bits(128.0, kPaired) >> 8,
                                    ", ", lane % 4 == 0 ? 0x4140 : 0x4342, ')');
    return dialect_.fma_pair(biased, twice(1), twice(-128));
  }
  const std::optional<ScalarOp> op = op_of(at(value));
  if (to != kPaired || (op != ScalarOp::Add && op != ScalarOp::Sub && op != ScalarOp::Mul)) return {};
  const std::optional<std::string> left = narrow_pair(at(value).operands[0], lane);
  const std::optional<std::string> right = narrow_pair(at(value).operands[1], lane);
  if (at(value).type.dtype != DType::Float32 || !left || !right) return {};
  if (op == ScalarOp::Mul) return dialect_.fma_pair(*left, *right, twice(-0.0));
  return dialect_.fma_pair(*right, twice(op == ScalarOp::Add ? 1 : -1), *left);
}

std::optional<std::string> PackedLanes::narrow_pair(Reg reg, int lane) const {
  if (const auto* constant = std::get_if<ins::Constant>(&at(reg).op)) {
    if (convert(constant->value, kPaired) != constant->value) return {};
    return twice(std::get<double>(constant->value));
  }
  const bool is_splat = std::holds_alternative<ins::Splat>(at(reg).op);
  const Instruction& cast = at(is_splat ? at(reg).operands[0] : reg);
  if (op_of(cast) != ScalarOp::Cast || at(cast.operands[0]).type.dtype != kPaired) return {};
  const Lanes& halves = registers_[cast.operands[0]];
  return text('(', halves[is_splat ? 0 : lane], " | (unsigned)", halves[is_splat ? 0 : lane + 1], " << 16)");
}

}  // namespace fusile::gpu
