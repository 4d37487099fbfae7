// The part of CodeBuilder that keeps positions in 32 bits. PyTorch's are int64, so in
//
//     table[clamp(query - key, -128, 128) + 128]
//
// each step would take a GPU two instructions or more. The ranges also prove that the index needs no check.
#include <algorithm>
#include <limits>

#include "kernel/code/builder.h"

namespace fusile {
namespace {

using enum ScalarOp;

constexpr Range kInt32{std::numeric_limits<int32_t>::min(), std::numeric_limits<int32_t>::max()};

bool fits(const Range& range) { return range.min >= kInt32.min && range.max <= kInt32.max; }

std::optional<Range> range_of(ScalarOp op, const Range& x, const Range& y) {
  switch (op) {
    case Add:
      return Range{x.min + y.min, x.max + y.max};
    case Sub:
      return Range{x.min - y.max, x.max - y.min};
    case Mul: {
      const auto [low, high] = std::minmax({x.min * y.min, x.min * y.max, x.max * y.min, x.max * y.max});
      return Range{low, high};
    }
    case Neg:
      return Range{-x.max, -x.min};
    case Abs:
      return Range{0, std::max(-x.min, x.max)};
    case Min:
      return Range{std::min(x.min, y.min), std::min(x.max, y.max)};
    case Max:
      return Range{std::max(x.min, y.min), std::max(x.max, y.max)};
    case Select:
      return Range{std::min(x.min, y.min), std::max(x.max, y.max)};
    case Div:
    case Rem:
      if (y.min < 1) return {};
      return Range{std::min<int64_t>(x.min, 0), std::clamp<int64_t>(x.max, 0, op == Rem ? y.max - 1 : kInt32.max)};
    default:
      return {};
  }
}

std::optional<bool> decided(ScalarOp comparison, const Range& x, const Range& y) {
  if (x.max < y.min) return comparison != Eq;
  if (x.min > y.max) return comparison == Ne;
  if (comparison == Le && x.max == y.min) return true;
  if (comparison == Lt && x.min == y.max) return false;
  return {};
}

}  // namespace

Reg CodeBuilder::data(const Expr& value) {
  if (index_dtype() == DType::Int32 && is_small(value)) return widened({index(value), value.range()});
  return compute(value, DType::Int64);
}

Reg CodeBuilder::index_as_data(const Expr& value) {
  if (index_dtype() != DType::Int32 || is_small(value)) return data(value);
  return widened({index(value), {0, kInt32.max}});
}

std::optional<CodeBuilder::Narrow> CodeBuilder::narrow_of(Reg reg) {
  if (const auto found = narrow_.find(reg); found != narrow_.end()) return found->second;
  const std::optional<int64_t> number = integer_in(reg);
  if (!number || !fits({*number, *number})) return {};
  return Narrow{cast(reg, DType::Int32), {*number, *number}};
}

/// A length that all lanes are compared with, brought as near to their range as gives the same answers.
std::optional<CodeBuilder::Narrow> CodeBuilder::narrow_beside(Reg reg, const Range& others) {
  const Range wider{others.min - 1, others.max + 1};
  if (!std::holds_alternative<ins::Splat>(instruction(reg).op) || !fits(wider)) return {};
  const int lanes = type(reg).lanes;
  const Reg at_least = apply(Max, {instruction(reg).operands[0], constant(wider.min, {DType::Int64})});
  return Narrow{widen(cast(apply(Min, {at_least, constant(wider.max, {DType::Int64})}), DType::Int32), lanes), wider};
}

/// The result is not shared, since its range holds only where this value is used.
Reg CodeBuilder::widened(const Narrow& narrow) {
  if (integer_in(narrow.reg)) return cast(narrow.reg, DType::Int64);
  const Reg wide = append({ins::Apply{Cast}, {DType::Int64, type(narrow.reg).lanes}, {narrow.reg}});
  narrow_.emplace(wide, narrow);
  return wide;
}

Reg CodeBuilder::apply_in_32_bits(ScalarOp op, const std::vector<Reg>& operands) {
  const Reg left = operands[op == Select ? 1 : 0];
  if (!narrow_.contains(left) && !narrow_.contains(operands.back())) return kNoReg;
  std::optional<Narrow> x = narrow_of(left);
  std::optional<Narrow> y = narrow_of(operands.back());
  if (is_comparison(op) && !x && y) x = narrow_beside(left, y->range);
  if (is_comparison(op) && x && !y) y = narrow_beside(operands.back(), x->range);
  if (!x || !y) return kNoReg;
  std::vector<Reg> narrow = operands;
  narrow[op == Select ? 1 : 0] = x->reg;
  narrow.back() = y->reg;
  if (is_comparison(op)) {
    const std::optional<bool> answer = decided(op, x->range, y->range);
    return answer ? constant(int64_t{*answer}, {DType::Bool, type(left).lanes}) : apply(op, narrow);
  }
  const std::optional<Range> range = range_of(op, x->range, y->range);
  return range && fits(*range) ? widened({apply(op, narrow), *range}) : kNoReg;
}

}  // namespace fusile
