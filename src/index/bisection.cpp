// Intervals overestimate an expression that holds a variable twice: for d0 in [0, 7], `d0 - d0 // 2` seems to reach
// from -3 to 7. They get tighter as the variables' ranges are halved, and are exact at a point.
#include <algorithm>

#include "index/node.h"

namespace fusile {
namespace {

/// How many parts of an expression one search may evaluate, which takes about a second.
constexpr int64_t kBudget = int64_t{1} << 25;

using Box = std::vector<Range>;

bool is_point(Range range) { return range.min == range.max; }

Range combine(Expr::Kind kind, Range left, Range right) {
  const auto at = [&](Expr::Kind operation, int64_t point) { return fold(operation, point, right.min); };
  const bool divides = kind == Expr::Kind::FloorDiv || kind == Expr::Kind::Mod;
  const bool has_one_quotient =
      divides && is_point(right) && at(Expr::Kind::FloorDiv, left.min) == at(Expr::Kind::FloorDiv, left.max);
  return has_one_quotient ? Range{at(kind, left.min), at(kind, left.max)} : fold(kind, left, right);
}

Range range_in(const Expr& value, const std::vector<Expr>& variables, const Box& box) {
  if (value.constant()) return value.range();
  if (value.operands().empty()) return box[std::ranges::find(variables, value) - variables.begin()];
  Range range = range_in(value.operands()[0], variables, box);
  for (const Expr& operand : value.operands().subspan(1))
    range = combine(value.kind(), range, range_in(operand, variables, box));
  return range;
}

}  // namespace

std::optional<bool> stays_within(const Expr& value, Range bounds) {
  if (known_at_most(bounds.min, value) && known_at_most(value, bounds.max)) return true;
  const std::vector<Expr> all = variables(value);
  std::vector<Box> pending(1);
  for (const Expr& variable : all) pending[0].push_back(variable.range());
  for (int64_t spent = 0; !pending.empty(); spent += value.parts()) {
    if (spent > kBudget) return {};
    Box box = std::move(pending.back());
    pending.pop_back();
    const Range range = range_in(value, all, box);
    if (range.min >= bounds.min && range.max <= bounds.max) continue;
    if (range.max < bounds.min || range.min > bounds.max || std::ranges::all_of(box, is_point)) return false;
    Range& widest = *std::ranges::max_element(box, {}, [](Range each) { return each.max - each.min; });
    const Range whole = widest;
    widest.max = whole.min + (whole.max - whole.min) / 2;
    pending.push_back(box);
    widest = {widest.max + 1, whole.max};
    pending.push_back(std::move(box));
  }
  return true;
}

}  // namespace fusile
