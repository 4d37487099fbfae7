#include "kernel/body/bundle.h"

#include <algorithm>

#include "kernel/body/axes.h"
#include "kernel/patterns/accesses.h"
#include "support/text.h"

namespace fusile {
namespace {

/// Rebuilds a body with each of its numbers replaced, always in the same order.
class Renumberer {
 public:
  using Replace = std::function<Expr(const Expr& number, bool is_index)>;

  Renumberer(Body body, Replace replace) : body_(std::move(body)), replace_(std::move(replace)) {}

  std::optional<Body> run() && {
    for (Body::Axis& axis : body_.axes) axis.extent = replace_(axis.extent, true);
    for (Term& term : body_.terms) {
      const auto* constant = term.as<term::Constant>();
      if (constant != nullptr && term.dtype != DType::Bool) {
        const Expr bits = replace_(static_cast<int64_t>(to_bits(constant->value, term.dtype)), false);
        if (!bits.constant()) term.op = term::Bits{bits};
      } else if (Expr* expr = expr_of(term)) {
        *expr = rebuild(*expr);
      }
    }
    for (Body::Store& store : body_.stores) store.offset = rebuild(store.offset);
    return is_linear_ ? std::optional(std::move(body_)) : std::nullopt;
  }

 private:
  Expr rebuild(Expr rest) {
    std::vector<Expr> positions = variables(rest);
    std::erase_if(positions, [](const Expr& variable) { return variable.role() == Role::Size; });
    std::ranges::sort(positions, {}, [](const Expr& variable) { return std::pair(variable.role(), variable.id()); });
    Expr result = 0;
    for (const Expr& position : positions) {
      const std::optional<Linear> linear = linear_in(rest, position);
      is_linear_ &= linear && !linear->coefficient.mentions(Role::Axis) && !linear->coefficient.mentions(Role::Data);
      if (!is_linear_) return 0;
      const Expr renamed = position.role() == Role::Axis
                               ? body_.variable(position.id())
                               : Expr::variable(Role::Data, position.id(), *expr_of(body_.terms[position.id()]));
      // Members whose lanes are consecutive should not share code with those that gather.
      result += renamed * (linear->coefficient == 1 ? 1 : replace_(linear->coefficient, true));
      rest = linear->rest;
    }
    return result + replace_(rest, true);
  }

  Body body_;
  Replace replace_;
  bool is_linear_ = true;
};

std::string describe_with_buffers(const Body& body) {
  std::string result = text(body.device, '\n', body);
  for (const Body::Buffer& buffer : body.buffers) result += text(buffer.dtype, buffer.shares_memory ? "* " : " ");
  return result;
}

Range hull_of(const Shape& numbers) {
  Range hull = numbers[0].range();
  for (const Expr& number : numbers) {
    hull = {std::min(hull.min, number.range().min), std::max(hull.max, number.range().max)};
  }
  return hull;
}

}  // namespace

double hinted_points(const Bundle& bundle) {
  double points = 0;
  for (const Bundle::Family& family : bundle.families) points += family.members * point_count(family.body, ~AxisSet{0});
  return points;
}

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

std::string to_text(const Bundle& bundle) {
  std::string result = bundle.interleaved ? "abreast\n" : "";
  for (const auto& [body, members, assumed] : bundle.families) {
    result += text(members, " of ", describe_with_buffers(body), "below ", join(body.index_bounds));
    for (const Expr& size : body.sizes) result += text(" [", size.range().min, ", ", size.range().max, ']');
    result += '\n';
  }
  return result;
}

std::optional<Pattern> pattern_of(const Body& body) {
  if (body.is_ordered() || body.totals_columns() || body.nested_axes() != 0) return {};
  Pattern pattern{coalesce_axes(body)};
  for (const Expr& bound : body.index_bounds) pattern.index_bound = max(pattern.index_bound, bound);
  const auto collect = [&](const Expr& number, bool is_index) {
    pattern.numbers.push_back(number);
    // No stride exceeds a span, but the value of an iota may.
    if (is_index && number.constant()) pattern.index_bound = max(pattern.index_bound, std::abs(number.hint()));
    return Expr::size(static_cast<int>(pattern.numbers.size()), {0, Range().max}, 2);
  };
  const std::optional<Body> blank = Renumberer(pattern.body, collect).run();
  if (!blank) return {};
  pattern.key = describe_with_buffers(*blank);
  return pattern;
}

Generalised generalise(const Pattern& pattern, std::span<const Shape> members) {
  Generalised result{.sizes = std::vector<Shape>(members.size())};
  std::vector<Shape> columns;
  Shape symbols;
  const auto symbol_for = [&](const Shape& column) {
    if (column[0].constant() && std::ranges::count(column, column[0]) == column.size()) return column[0];
    const auto id = static_cast<int>(std::ranges::find(columns, column) - columns.begin());
    if (id == columns.size()) {
      columns.push_back(column);
      symbols.push_back(Expr::size(id, hull_of(column), column[0].hint()));
      for (size_t member = 0; member < members.size(); ++member) result.sizes[member].push_back(column[member]);
    }
    return symbols[id];
  };
  size_t next = 0;
  const auto next_column = [&] {
    Shape column;
    for (const Shape& numbers : members) column.push_back(numbers[next]);
    ++next;
    return column;
  };
  result.body = Renumberer(pattern.body, [&](const Expr&, bool) { return symbol_for(next_column()); }).run().value();

  // One constant bounds all members if it can. A size is made odd, so that its divisor calls for no variants.
  Shape bounds = next_column();
  const bool are_constant = std::ranges::all_of(bounds, [](const Expr& bound) { return !!bound.constant(); });
  for (Expr& bound : bounds) bound = are_constant ? bound : floor_div(bound, 2) * 2 + 1;
  const Expr bound = are_constant ? hull_of(bounds).max : symbol_for(bounds);
  result.body.index_bounds = {bound};
  for (Body::Buffer& buffer : result.body.buffers) buffer.span = bound;
  result.body.sizes = symbols;
  return result;
}

}  // namespace fusile
