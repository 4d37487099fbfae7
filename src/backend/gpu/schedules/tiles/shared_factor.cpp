#include "backend/gpu/schedules/tiles/shared_factor.h"

#include "backend/gpu/gpu_info.h"

namespace fusile::gpu {
namespace {

/// The swizzle is one of the address, and repeats after so many bytes.
constexpr int kSwizzleBytes = 1024;
constexpr int kWidePanel = 64;
constexpr int kFloatPadding = 4;

/// A choice between a vector and zeros.
struct Padded {
  Reg is_inside;
  Reg inside;
};

std::optional<Padded> as_padded(const CodeBuilder& code, Reg value) {
  const auto without_splat = [&](Reg reg) {
    return std::holds_alternative<ins::Splat>(code.instruction(reg).op) ? code.instruction(reg).operands[0] : reg;
  };
  const Instruction& choice = code.instruction(value);
  const auto* apply = std::get_if<ins::Apply>(&choice.op);
  if (apply == nullptr || apply->op != ScalarOp::Select) return {};
  const auto* outside = std::get_if<ins::Constant>(&code.instruction(without_splat(choice.operands[2])).op);
  if (outside == nullptr || to_bits(outside->value, choice.type.dtype) != 0) return {};
  return Padded{without_splat(choice.operands[0]), choice.operands[1]};
}

}  // namespace

Expr in_pairs(const Expr& row) {
  return floor_div(row, kUnit) * kUnit + mod(floor_div(row, 2), 4) * kRun + mod(floor_div(row, kRun), 4) * 2 +
         mod(row, 2);
}

int64_t SharedFactor::Sizes::slot_elements() const {
  return int64_t{rows} * (is_half(element) ? columns : columns + kFloatPadding);
}

SharedFactor::SharedFactor(CodeBuilder& code, const Sizes& sizes)
    : code_(code),
      sizes_(sizes),
      buffer_(code.allocate(Code::Buffer::Space::Shared, sizes.element, sizes.slots * sizes.slot_elements(),
                            kSwizzleBytes)) {}

int SharedFactor::panel() const { return sizes_.columns % kWidePanel == 0 ? kWidePanel : kUnit; }

Expr SharedFactor::offset(const Expr& slot, const Expr& row, const Expr& column) const {
  const Expr start = mod(slot, sizes_.slots) * sizes_.slot_elements();
  if (!is_half(sizes_.element)) return start + row * (sizes_.columns + kFloatPadding) + column;
  const int pieces = panel() / kRun;
  const Division place = divide(floor_div(column, kRun), pieces);
  const Expr pattern = mod(floor_div(row, kWidePanel / panel()), pieces);
  const Expr piece =
      code_.name(code_.apply(ScalarOp::Xor, {code_.index(place.remainder), code_.index(pattern)}), pieces);
  return start + (place.quotient * sizes_.rows + row) * panel() + piece * kRun;
}

void SharedFactor::fill(const Expr& slot, const Expr& thread, TermId value, const Points& at,
                        bool has_consecutive_columns, const Part& part) const {
  const int lanes = kWidestAccess / byte_size(sizes_.element);
  const int64_t pieces = part.rows * part.columns / lanes;
  struct Piece {
    Expr offset;
    Reg value;
    Reg exists;
  };
  // All loads are under way before the first store waits for one.
  std::vector<Piece> computed;
  for (int64_t first = 0; first < pieces; first += thread.extent().hint()) {
    const Reg exists = code_.less(first + thread, pieces);
    const Division place =
        divide(min(first + thread, pieces - 1), has_consecutive_columns ? part.columns / lanes : part.rows);
    const Expr row = has_consecutive_columns ? place.quotient : place.remainder;
    const Expr column = (has_consecutive_columns ? place.remainder : place.quotient) * lanes;
    const Expr to = offset(slot, part.first_row + row, part.first_column + column);
    Emitter points =
        at(is_half(sizes_.element) && !sizes_.keeps_order ? in_pairs(row) : row, column + CodeBuilder::lane(lanes));
    if (start_copy(to, points.value(value), points.mask(), exists)) continue;
    computed.push_back({to + CodeBuilder::lane(lanes), points.value_or(value, 0, lanes), exists});
  }
  for (const Piece& piece : computed) code_.store(buffer_, piece.offset, piece.value, piece.exists);
}

/// False unless the value lies in memory as it is, or is zero. Nothing then uses its load.
bool SharedFactor::start_copy(const Expr& to, Reg value, Reg mask, Reg exists) const {
  if (const std::optional<Padded> padded = as_padded(code_, value))
    return start_copy(to, padded->inside, code_.both(mask, padded->is_inside), exists);
  const Instruction source = code_.instruction(value);
  const auto* load = std::get_if<ins::Load>(&source.op);
  const auto is_scalar = [&](Reg reg) { return reg == kNoReg || code_.type(reg).lanes == 1; };
  if (load == nullptr || load->alignment < kWidestAccess || is_scalar(value) || !is_scalar(source.operands[0]) ||
      !is_scalar(mask))
    return false;
  std::vector<Reg> operands{code_.index(to), source.operands[0]};
  if (mask != kNoReg) {
    operands[1] = code_.apply(ScalarOp::Select, {mask, operands[1], code_.index(0)});
    operands.push_back(mask);
  }
  code_.when(exists, [&] { code_.append({ins::StartCopy{buffer_, load->buffer, sizes_.slides}, {}, operands}); });
  return true;
}

}  // namespace fusile::gpu
