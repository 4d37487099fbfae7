#include "kernel/patterns/intervals.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace fusile {
namespace {

using enum ScalarOp;

/// Sums and differences of such numbers cannot wrap in int64.
constexpr int64_t kMaxMagnitude = int64_t{1} << 60;

/// With a shorter edge to its cells, walking a table saves little over testing each point.
constexpr int64_t kMinCell = 8;

/// The length of the aligned runs of the variable throughout which `value` stays the same, or 0 if it always does.
int64_t step_of(const Expr& value, const Expr& variable) {
  if (value == variable) return 1;
  if (value.kind() == Expr::Kind::FloorDiv && value.operands()[0] == variable)
    return value.operands()[1].constant().value_or(1);
  int64_t step = 0;
  for (const Expr& operand : value.operands()) step = std::gcd(step, step_of(operand, variable));
  return step;
}

/// Two int64 terms. A bool is 0 or 1.
struct Interval {
  TermId low;
  TermId high;
};

class IntervalFinder {
 public:
  IntervalFinder(Body& body, AxisSet rows, AxisSet columns) : body_(body), rows_(rows), columns_(columns) {}

  bool is_along_both(TermId id) const {
    return (body_.terms[id].axes & rows_) != 0 && (body_.terms[id].axes & columns_) != 0;
  }

  Interval of(TermId id) {
    if (!known_.contains(id)) known_.emplace(id, derive(Term(body_.terms[id]), id));
    return known_.at(id);
  }

  Proof prove(TermId condition, TermId other) && {
    const TermId holds = apply(Lt, number(0), of(condition).low);
    if (extremes_.empty()) return {};
    const bool is_sharp = is_sharp_;
    const TermId other_holds = other == kNoTerm ? kNoTerm : apply(Lt, number(0), of(other).low);
    return {holds, other_holds, std::move(extremes_), std::move(lookups_), is_sharp};
  }

 private:
  Interval derive(const Term& term, TermId id) {
    if (!is_along_both(id)) return extremes_of(wide(id), (term.axes & (rows_ | columns_)) != 0);
    if (const auto* index = term.as<term::Index>(); index != nullptr && term.operands.empty())
      return of_index(index->value);
    if (const auto* load = term.as<term::Load>(); load != nullptr && term.operands.empty() && term.guard == kNoTerm)
      return of_table(id, load->offset);
    const auto* how = term.as<term::Apply>();
    const auto is_whole = [&](TermId operand) {
      return is_integer(body_.terms[operand].dtype) || body_.terms[operand].dtype == DType::Bool;
    };
    if (how == nullptr || !std::ranges::all_of(term.operands, is_whole)) return unknown(term.dtype);
    std::vector<Interval> operands;
    for (const TermId operand : term.operands) operands.push_back(of(operand));
    if (how->op == Select) return choice(operands[0], operands[1], operands[2]);
    if (how->op == Copy) return operands[0];
    return term.dtype == DType::Bool ? logic(how->op, operands[0], operands.back())
                                     : arithmetic(how->op, operands[0], operands.back(), term.dtype);
  }

  /// An index is often a part along the rows plus a part along the columns.
  Interval of_index(const Expr& index) {
    const Expr of_rows = substitute(index, [&](const Expr& variable) {
      return (axes_in(variable) & columns_) != 0 ? std::optional<Expr>(0) : std::nullopt;
    });
    if ((axes_in(index - of_rows) & rows_) != 0) return unknown(DType::Int64);
    const auto part = [&](const Expr& value) {
      return extremes_of(body_.add({term::Index{value}, DType::Int64}), true);
    };
    const Interval first = part(of_rows);
    return arithmetic(Add, first, part(index - of_rows), DType::Int64);
  }

  /// Whether an edge has long cells, or few. A cell may have an axis of its own, which the offset then lacks.
  bool is_coarse(const Expr& offset, AxisSet edge) const {
    Expr cell = 1;
    Expr points = 1;
    for (const int axis : listed(edge)) {
      const int64_t step = step_of(offset, body_.variable(axis));
      cell *= step == 0 ? body_.axes[axis].extent : step;
      points *= body_.axes[axis].extent;
    }
    return known_at_most(kMinCell, cell) || (edge == rows_ && known_at_most(points, 2 * kMinCell));
  }

  Interval of_table(TermId load, const Expr& offset) {
    if (!is_coarse(offset, rows_) || !is_coarse(offset, columns_)) return unknown(body_.terms[load].dtype);
    Lookup lookup{load};
    for (const int axis : listed(axes_in(offset) & (rows_ | columns_))) {
      const int64_t step = step_of(offset, body_.variable(axis));
      const TermId cells = body_.add({term::Index{floor_div(body_.variable(axis), step)}, DType::Int64});
      const Interval touched = extremes_of(cells, true);
      lookup.walks.push_back({axis, step, touched.low, touched.high});
    }
    const TermId value = wide(load);
    for (const ScalarOp combine : {Min, Max})
      lookup.extremes.push_back(body_.add({term::Reduce{combine}, DType::Int64, {value}}));
    lookups_.push_back(lookup);
    return {lookup.extremes[0], lookup.extremes[1]};
  }

  Interval logic(ScalarOp op, const Interval& x, const Interval& y) {
    switch (op) {
      case Lt:
      case Le:
        return {wide(apply(op, x.high, y.low)), wide(apply(op, x.low, y.high))};
      case Eq: {
        const Interval below = logic(Le, x, y);
        return logic(And, below, logic(Le, y, x));
      }
      case Ne:
        return logic(Not, logic(Eq, x, y), y);
      case Not:
        return {apply(Sub, number(1), x.high), apply(Sub, number(1), x.low)};
      case And:
      case Or:
        return endwise(op == And ? Min : Max, x, y);
      default:
        return unknown(DType::Bool);
    }
  }

  Interval arithmetic(ScalarOp op, const Interval& x, const Interval& y, DType dtype) {
    const auto negated = [&](const Interval& z) {
      return Interval{apply(Sub, number(0), z.high), apply(Sub, number(0), z.low)};
    };
    Interval result = x;
    if (op == Min || op == Max) return endwise(op, x, y);
    if (op == Add || op == Sub) {
      result = endwise(Add, x, op == Add ? y : negated(y));
    } else if (op == Neg || op == Abs) {
      result = op == Neg ? negated(x) : endwise(Max, endwise(Max, x, negated(x)), {number(0), number(0)});
    } else if (op != Cast) {
      return unknown(dtype);
    }
    const Interval safe{number(-kMaxMagnitude), number(kMaxMagnitude)};
    const TermId has_safe_operands = apply(And, lies_in(x, safe), lies_in(y, safe));
    const TermId is_exact = wide(apply(And, has_safe_operands, lies_in(result, any(dtype))));
    return choice({is_exact, is_exact}, result, any(dtype));
  }

  Interval choice(const Interval& condition, const Interval& x, const Interval& y) {
    const auto end = [&](ScalarOp combine, TermId first, TermId second) {
      const TermId unsure = select(condition.high, apply(combine, first, second), second);
      return select(condition.low, first, unsure);
    };
    return {end(Min, x.low, y.low), end(Max, x.high, y.high)};
  }

  Interval extremes_of(TermId value, bool varies) {
    if (!varies) return {value, value};
    for (const ScalarOp combine : {Min, Max})
      extremes_.push_back(body_.add({term::Reduce{combine}, DType::Int64, {value}}));
    return {extremes_.end()[-2], extremes_.back()};
  }

  Interval unknown(DType dtype) {
    is_sharp_ = false;
    return any(dtype);
  }
  Interval any(DType dtype) {
    return {number(std::get<int64_t>(identity_of(Max, dtype))), number(std::get<int64_t>(identity_of(Min, dtype)))};
  }
  Interval endwise(ScalarOp op, const Interval& x, const Interval& y) {
    return {apply(op, x.low, y.low), apply(op, x.high, y.high)};
  }
  TermId lies_in(const Interval& x, const Interval& bounds) {
    const TermId from_below = apply(Le, bounds.low, x.low);
    return apply(And, from_below, apply(Le, x.high, bounds.high));
  }

  TermId select(TermId flag, TermId if_set, TermId if_not) {
    return body_.add({term::Apply{Select}, DType::Int64, {apply(Lt, number(0), flag), if_set, if_not}});
  }
  TermId apply(ScalarOp op, TermId x, TermId y) {
    return body_.add({term::Apply{op}, is_comparison(op) ? DType::Bool : body_.terms[x].dtype, {x, y}});
  }
  TermId wide(TermId id) { return body_.add({term::Apply{Cast}, DType::Int64, {id}}); }
  TermId number(int64_t value) { return body_.add({term::Constant{value}, DType::Int64}); }

  Body& body_;
  AxisSet rows_;
  AxisSet columns_;
  std::map<TermId, Interval> known_;
  std::vector<TermId> extremes_;
  std::vector<Lookup> lookups_;
  bool is_sharp_ = true;
};

}  // namespace

Proof prove_for_block(Body& body, TermId condition, TermId other, std::span<const TermId> checks, AxisSet rows,
                      AxisSet columns) {
  IntervalFinder finder(body, rows, columns);
  const auto is_along_both = [&](TermId id) { return finder.is_along_both(id); };
  if (std::ranges::any_of(checks, is_along_both)) return {};
  for (const TermId check : checks) finder.of(check);
  return std::move(finder).prove(condition, other);
}

}  // namespace fusile
