// The half of CodeBuilder that turns index expressions into instructions and memory accesses.
#include <algorithm>
#include <numeric>
#include <tuple>

#include "kernel/code/builder.h"
#include "support/error.h"

namespace fusile {
namespace {

std::optional<Expr> lane_in(const Expr& value) {
  if (!value.mentions(Role::Lane)) return {};
  const std::vector<Expr> all = variables(value);
  return *std::ranges::find(all, Role::Lane, &Expr::role);
}

}  // namespace

bool CodeBuilder::is_small(const Expr& value) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  return value.range().min > -kLimit && value.range().max < kLimit && std::ranges::all_of(value.operands(), is_small);
}

Expr CodeBuilder::name(Reg reg, const Expr& extent) {
  return Expr::variable(Role::Register, cast(reg, index_dtype()), extent);
}

Expr CodeBuilder::coordinate(ins::Coordinate::Kind kind, const Expr& extent) {
  return name(share({ins::Coordinate{kind}, {index_dtype()}}), extent);
}

Reg CodeBuilder::index_math(ScalarOp op, Reg left, Reg right) {
  std::vector<Reg> operands{left, right};
  const int lanes = match_lanes(operands);
  return share({ins::IndexMath{op}, {type(left).dtype, lanes}, std::move(operands)});
}

Reg CodeBuilder::divide(const Expr& value, DType dtype) {
  const Expr& dividend = value.operands()[0];
  const Reg top = compute(dividend, dtype);
  const Reg bottom = compute(max(value.operands()[1], 1), dtype);
  const bool wants_quotient = value.kind() == Expr::Kind::FloorDiv;
  if (known_at_most(0, dividend)) return index_math(wants_quotient ? ScalarOp::Div : ScalarOp::Rem, top, bottom);

  const Reg remainder = apply(ScalarOp::Rem, {top, bottom});
  const Reg rounded_up = apply(ScalarOp::Lt, {remainder, compute(0, dtype)});
  if (wants_quotient) return index_math(ScalarOp::Sub, apply(ScalarOp::Div, {top, bottom}), cast(rounded_up, dtype));
  return apply(ScalarOp::Select, {rounded_up, index_math(ScalarOp::Add, remainder, bottom), remainder});
}

Reg CodeBuilder::fold(ScalarOp op, std::span<const Expr> operands, DType dtype) {
  // Scalars before vectors, and older registers before newer ones, leave the most for outer loops to do. A constant
  // comes last among the scalars, where it can become part of an address.
  std::vector<std::tuple<int, bool, Reg>> parts;
  for (const Expr& operand : operands) {
    const Reg reg = compute(operand, dtype);
    parts.emplace_back(type(reg).lanes, operand.constant().has_value(), reg);
  }
  std::ranges::sort(parts);
  Reg result = std::get<2>(parts[0]);
  for (size_t i = 1; i < parts.size(); ++i) result = index_math(op, result, std::get<2>(parts[i]));
  return result;
}

Reg CodeBuilder::compute(const Expr& value, DType dtype) {
  if (const auto fixed = value.constant()) return constant(*fixed, {dtype});
  const bool is_register = value.kind() == Expr::Kind::Variable && value.role() != Role::Size;
  if (dtype != index_dtype() && (is_register || is_small(value))) {
    return cast(index(value), dtype);
  }
  const auto key = std::pair(value, dtype);
  for (const Scope& scope : scopes_) {
    if (const auto found = scope.indices.find(key); found != scope.indices.end()) return found->second;
  }
  const Reg result = [&] {
    const std::span<const Expr> operands = value.operands();
    switch (value.kind()) {
      case Expr::Kind::Sum:
        return fold(ScalarOp::Add, operands, dtype);
      case Expr::Kind::Product:
        return fold(ScalarOp::Mul, operands, dtype);
      case Expr::Kind::FloorDiv:
      case Expr::Kind::Mod:
        return divide(value, dtype);
      case Expr::Kind::Min:
        return apply(ScalarOp::Min, {compute(operands[0], dtype), compute(operands[1], dtype)});
      case Expr::Kind::Max:
        return apply(ScalarOp::Max, {compute(operands[0], dtype), compute(operands[1], dtype)});
      default:
        if (value.role() == Role::Size) return share({ins::Size{value.id()}, {dtype}});
        if (value.role() == Role::Lane) return share({ins::Ramp{}, {dtype, static_cast<int>(value.extent().hint())}});
        FUSILE_CHECK(value.role() == Role::Register, value, " has no place in a kernel's code");
        return value.id();
    }
  }();
  return scopes_.back().indices[key] = result;
}

Reg CodeBuilder::less(const Expr& left, const Expr& right) {
  const Expr room = right - left - 1;
  if (known_at_most(0, room)) return kNoReg;
  if (room.constant()) return constant(int64_t{0}, {DType::Bool});
  if (const auto lane = lane_in(room)) {
    // Dividing keeps the sign, and drops the lane when the boundary falls between vectors.
    const Expr whole_vectors = floor_div(room, lane->extent());
    if (!whole_vectors.mentions(Role::Lane)) return less(-1, whole_vectors);
  }
  return apply(ScalarOp::Lt, {index(left), index(right)});
}

struct CodeBuilder::Address {
  std::vector<Reg> operands;  ///< the offset, and the mask if there is one
  int lanes;
  int alignment;
};

CodeBuilder::Address CodeBuilder::address(int buffer, const Expr& offset, Reg mask) {
  const int bytes = byte_size(code_.buffers[buffer].dtype);
  const auto lane = lane_in(offset);
  const auto linear = lane ? linear_in(offset, *lane) : std::nullopt;
  const bool consecutive = linear && linear->coefficient == 1 && type(index(linear->rest)).lanes == 1;
  const Expr& first = consecutive ? linear->rest : offset;
  const Reg reg = index(first);
  Address result{{reg}, consecutive ? static_cast<int>(lane->extent().hint()) : type(reg).lanes, bytes};
  if (type(reg).lanes == 1) {
    result.alignment = std::gcd(code_.buffers[buffer].alignment, static_cast<int>(known_divisor(first) % 64) * bytes);
  }
  if (mask != kNoReg) result.operands.push_back(result.lanes == 1 ? combine_lanes(ScalarOp::Or, mask) : mask);
  return result;
}

Reg CodeBuilder::load(int buffer, const Expr& offset, Reg mask) {
  Address from = address(buffer, offset, mask);
  return append({ins::Load{buffer, from.alignment}, {code_.buffers[buffer].dtype, from.lanes}, from.operands});
}

void CodeBuilder::store(int buffer, const Expr& offset, Reg value, Reg mask, bool streaming) {
  Address to = address(buffer, offset, mask);
  to.operands.insert(to.operands.begin(), widen(value, to.lanes));
  append({ins::Store{buffer, to.alignment, streaming}, {}, to.operands});
}

void CodeBuilder::combine_atomically(int buffer, const Expr& offset, Reg value, Reg mask, ScalarOp combine) {
  store(buffer, offset, value, mask);
  std::get<ins::Store>(code_.instructions.back().op).combine = combine;
}

}  // namespace fusile
