// Arithmetic on numbers and on intervals.
#include <algorithm>
#include <limits>

#include "index/node.h"
#include "support/error.h"

namespace fusile {
namespace {

using Kind = Expr::Kind;

constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

int64_t saturate(__int128 value) { return static_cast<int64_t>(std::clamp<__int128>(value, kLowest, kHighest)); }

Range add(Range left, Range right) {
  return {left.min == kLowest || right.min == kLowest ? kLowest : saturate(__int128{left.min} + right.min),
          left.max == kHighest || right.max == kHighest ? kHighest : saturate(__int128{left.max} + right.max)};
}

int64_t multiply_ends(int64_t left, int64_t right) {
  const bool unbounded = std::min(left, right) == kLowest || std::max(left, right) == kHighest;
  const __int128 product = __int128{left} * right;
  if (unbounded && product != 0) return product < 0 ? kLowest : kHighest;
  return saturate(product);
}

Range multiply(Range left, Range right) {
  const auto [low, high] = std::minmax({multiply_ends(left.min, right.min), multiply_ends(left.min, right.max),
                                        multiply_ends(left.max, right.min), multiply_ends(left.max, right.max)});
  return {low, high};
}

Range quotients(Range dividend, Range divisor) {
  const int64_t least = std::max<int64_t>(divisor.min, 1);
  const int64_t most = std::max<int64_t>(divisor.max, 1);
  Range result;
  if (dividend.min != kLowest) result.min = fold(Kind::FloorDiv, dividend.min, dividend.min < 0 ? least : most);
  if (dividend.max != kHighest) result.max = fold(Kind::FloorDiv, dividend.max, dividend.max < 0 ? most : least);
  return result;
}

Range remainders(Range dividend, Range divisor) {
  const int64_t most = divisor.max == kHighest ? kHighest : std::max<int64_t>(divisor.max, 1) - 1;
  return {0, dividend.min >= 0 ? std::min(most, dividend.max) : most};
}

}  // namespace

int64_t fold(Kind kind, int64_t left, int64_t right) {
  switch (kind) {
    case Kind::Sum:
      return static_cast<int64_t>(static_cast<uint64_t>(left) + static_cast<uint64_t>(right));
    case Kind::Product:
      return static_cast<int64_t>(static_cast<uint64_t>(left) * static_cast<uint64_t>(right));
    case Kind::FloorDiv:
      return right <= 0 ? 0 : left / right - (left % right < 0 ? 1 : 0);
    case Kind::Mod:
      return right <= 0 ? 0 : left % right + (left % right < 0 ? right : 0);
    case Kind::Min:
      return std::min(left, right);
    case Kind::Max:
      return std::max(left, right);
    default:
      FUSILE_FAIL("not an operation");
  }
}

Range fold(Kind kind, Range left, Range right) {
  switch (kind) {
    case Kind::Sum:
      return add(left, right);
    case Kind::Product:
      return multiply(left, right);
    case Kind::FloorDiv:
      return quotients(left, right);
    case Kind::Mod:
      return remainders(left, right);
    default:
      return {fold(kind, left.min, right.min), fold(kind, left.max, right.max)};
  }
}

int64_t evaluate(const Expr& value, std::span<const int64_t> sizes) {
  const ExprNode* node = ExprNode::of(value);
  if (!node) return value.hint();
  if (node->kind == Kind::Variable) {
    FUSILE_CHECK(node->role == Role::Size && node->id < sizes.size(), value);
    return sizes[node->id];
  }
  int64_t result = evaluate(node->operands[0], sizes);
  for (const Expr& operand : std::span(node->operands).subspan(1)) {
    result = fold(node->kind, result, evaluate(operand, sizes));
  }
  return result;
}

}  // namespace fusile
