#include "graph/growth.h"

#include <algorithm>

namespace fusile {
namespace {

struct Census {
  int positions = 0;
  bool is_affine = true;
};

void count(const Expr& expr, Census& census) {
  if (census.positions > kMaxIndexGrowth || !expr.mentions(Role::Dim)) return;
  if (expr.kind() == Expr::Kind::Variable) ++census.positions;
  const auto varies = [](const Expr& operand) { return operand.mentions(Role::Dim); };
  const bool is_power = expr.kind() == Expr::Kind::Product && std::ranges::count_if(expr.operands(), varies) > 1;
  if (expr.kind() >= Expr::Kind::FloorDiv || is_power) census.is_affine = false;
  for (const Expr& operand : expr.operands()) count(operand, census);
}

}  // namespace

int index_growth(const Shape& map) {
  int growth = 1;
  for (const Expr& entry : map) {
    Census census;
    count(entry, census);
    // A quotient and its remainder hold the index once each, and the next view may add them up.
    if (!census.is_affine) growth = std::max({growth, census.positions, 2});
  }
  return growth;
}

int index_growth(const Node& node) {
  if (const auto* view = node.as<op::View>()) return index_growth(view->map);
  return node.is<op::Gather>() ? index_growth(node.as<op::Gather>()->map) : 1;
}

}  // namespace fusile
