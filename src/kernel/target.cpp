#include "kernel/target.h"

#include "support/text.h"

namespace fusile {

Body specialise(const Body& body, const Assumptions& assumptions, std::span<const int64_t> hints) {
  Shape sizes;
  for (int id = 0; id < assumptions.sizes.size(); ++id) {
    const auto [divisor, range] = assumptions.sizes[id];
    const Range unbounded;
    const Range scaled{range.min == unbounded.min ? range.min : ceil_div(range.min, divisor).hint(),
                       range.max == unbounded.max ? range.max : floor_div(range.max, divisor).hint()};
    const bool is_fixed = range.min == range.max && range.min > 1;
    sizes.push_back(is_fixed ? range.min : divisor * Expr::size(id, scaled, hints[id] / divisor));
  }
  Body result = body;
  const auto rewrite = [&](Expr& expr) { expr = substitute(expr, Role::Size, sizes); };
  for (Body::Axis& axis : result.axes) rewrite(axis.extent);
  for (Body::Buffer& buffer : result.buffers) rewrite(buffer.span);
  for (Body::Store& store : result.stores) rewrite(store.offset);
  for (Expr& bound : result.index_bounds) rewrite(bound);
  for (Term& term : result.terms) {
    if (Expr* expr = expr_of(term)) rewrite(*expr);
  }
  result.sizes = std::move(sizes);
  return result;
}

std::string to_text(const Schedule& schedule) {
  std::string result = schedule.kind;
  for (const auto& [knob, value] : schedule.knobs) result += text(' ', knob, '=', value);
  return result;
}

}  // namespace fusile
