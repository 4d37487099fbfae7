#include "kernel/body/axes.h"

#include <algorithm>

#include "kernel/patterns/accesses.h"

namespace fusile {
namespace {

bool divides_an_axis(const Expr& expr) {
  if (!expr.mentions(Role::Axis)) return false;
  const bool divides = expr.kind() == Expr::Kind::FloorDiv || expr.kind() == Expr::Kind::Mod;
  return divides || std::ranges::any_of(expr.operands(), divides_an_axis);
}

/// The bytes of the accesses that need a division, and one for each other term that does.
double irregular_bytes(Body body) {
  double bytes = 0;
  for (const Access& access : accesses(body)) bytes += divides_an_axis(access.offset) ? access.bytes : 0;
  for (Term& term : body.terms) bytes += expr_of(term) != nullptr && divides_an_axis(*expr_of(term)) ? 1 : 0;
  return bytes;
}

/// `body` over `axes`, given where each of its own stands in them.
Body over_axes(Body body, std::vector<Body::Axis> axes, const Shape& positions) {
  body.axes = std::move(axes);
  for (Term& term : body.terms) {
    if (Expr* expr = expr_of(term)) *expr = substitute(*expr, Role::Axis, positions);
  }
  for (Body::Store& store : body.stores) {
    store.offset = substitute(store.offset, Role::Axis, positions);
    AxisSet covered = 0;
    for (size_t axis = 0; axis < positions.size(); ++axis) {
      if ((store.axes >> axis & 1) != 0) covered |= axes_in(positions[axis]);
    }
    store.axes = covered;
  }
  find_depths(body);
  return body;
}

using AxisLists = std::vector<std::vector<int>>;

/// `body` with one axis for each list, which runs over that list's axes, outermost first.
Body merged(const Body& body, const AxisLists& lists) {
  std::vector<Body::Axis> axes;
  Shape positions(body.axes.size());
  for (const std::vector<int>& list : lists) {
    const Shape parts = extents(body, list);
    const Expr whole = Expr::variable(Role::Axis, static_cast<int>(axes.size()), element_count(parts));
    const Shape index = unflatten_index(whole, parts);
    for (size_t i = 0; i < list.size(); ++i) positions[list[i]] = index[i];
    axes.push_back({element_count(parts), body.axes[list[0]].reduced});
  }
  return over_axes(body, std::move(axes), positions);
}

Body split(const Body& body, const Split& how) {
  const int axis = how.variable.id();
  std::vector<Body::Axis> axes = body.axes;
  axes[axis].extent = exact_div(axes[axis].extent, how.inner_extent).value();
  axes.push_back({how.inner_extent, axes[axis].reduced});
  Shape extents;
  for (const Body::Axis& each : axes) extents.push_back(each.extent);
  Shape positions = index_variables(Role::Axis, extents);
  positions[axis] = positions[axis] * how.inner_extent + positions.back();
  positions.pop_back();
  return over_axes(body, std::move(axes), positions);
}

/// The axes of `order`, in lists along each of which all of `accesses` are linear.
AxisLists linear_runs(const Body& body, std::span<const int> order, std::span<const Access> accesses) {
  AxisLists lists;
  for (size_t i = 0; i < order.size(); ++i) {
    const auto goes_on = [&](const Access& access) { return is_linear(body, access, order.subspan(i - 1, 2)); };
    if (i == 0 || body.axes[order[i]].reduced != body.axes[order[i - 1]].reduced ||
        !std::ranges::all_of(accesses, goes_on)) {
      lists.emplace_back();
    }
    lists.back().push_back(order[i]);
  }
  return lists;
}

}  // namespace

std::optional<Split> find_split(const Expr& expr) {
  if (!expr.mentions(Role::Axis)) return {};
  for (const Expr& operand : expr.operands()) {
    if (auto split = find_split(operand)) return split;
  }
  if (expr.kind() != Expr::Kind::FloorDiv && expr.kind() != Expr::Kind::Mod) return {};
  for (const Expr& variable : variables(expr.operands()[0])) {
    const auto linear = variable.role() == Role::Axis ? linear_in(expr.operands()[0], variable) : std::nullopt;
    if (!linear || linear->coefficient == 0) continue;
    const Expr step = known_at_most(0, linear->coefficient) ? linear->coefficient : -linear->coefficient;
    const auto inner = exact_div(expr.operands()[1], step);
    if (inner && *inner != 1 && *inner != variable.extent() && exact_div(variable.extent(), *inner)) {
      return Split{variable, *inner};
    }
  }
  return {};
}

Body coalesce_axes(const Body& body) {
  std::vector<Access> all = accesses(body);
  // Any other expression must stay linear too.
  for (Term term : body.terms) {
    if (term.as<term::Load>() == nullptr && expr_of(term) != nullptr) all.push_back({-1, *expr_of(term)});
  }
  return merged(body, linear_runs(body, memory_order(body), all));
}

Body regroup_axes(const Body& body) {
  constexpr size_t kMaxAxes = 16;
  const double irregular = irregular_bytes(body);
  if (irregular == 0) return body;
  const Access output = accesses(body).back();
  std::vector<int> order = memory_order(body);
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return typical_stride(body, output, axis); });
  Body result = merged(body, linear_runs(body, order, {&output, 1}));
  while (result.axes.size() < kMaxAxes) {
    std::vector<Access> all = accesses(result);
    std::ranges::stable_sort(all, std::greater(), &Access::bytes);
    const auto next = std::ranges::find_if(all, [](const Access& access) { return !!find_split(access.offset); });
    if (next == all.end()) break;
    result = split(result, find_split(next->offset).value());
  }
  return 2 * irregular_bytes(result) < irregular ? result : body;
}

}  // namespace fusile
