#include "kernel/patterns/small_integers.h"

#include <algorithm>
#include <cmath>

namespace fusile {
namespace {

using enum ScalarOp;
using Ranges = std::vector<std::optional<Range>>;

/// The integers that the dtype holds without a gap, or as many of them as can be multiplied without overflow.
Range integers_of(DType dtype) {
  if (dtype == DType::Bool || dtype == DType::UInt8) return {0, dtype == DType::Bool ? 1 : 255};
  const int bits = dtype == DType::BFloat16 ? 8 : dtype == DType::Float16 ? 11 : std::min(8 * byte_size(dtype) - 1, 24);
  return {-(int64_t{1} << bits), (int64_t{1} << bits) - (is_float(dtype) ? 0 : 1)};
}

std::optional<Range> range_of(ScalarOp op, std::span<const std::optional<Range>> operands) {
  const auto is_natural = [](const std::optional<Range>& range) { return range && range->min >= 0; };
  if (op == Copy || op == Cast) return operands[0];
  if (operands.size() < 2) return {};
  const std::optional<Range>& x = operands[operands.size() - 2];
  const std::optional<Range>& y = operands.back();
  const bool has_choice = op == Select && operands[0] && operands[0]->min == operands[0]->max;
  if (has_choice) return operands[0]->min != 0 ? x : y;
  if (op == And && x && y && x->min == x->max && y->min == y->max) return Range{x->min & y->min, x->min & y->min};
  if (op == And && (is_natural(x) || is_natural(y)))
    return Range{0, std::min(is_natural(x) ? x->max : Range().max, is_natural(y) ? y->max : Range().max)};
  if (!x || !y) return {};
  if (op == Select) return Range{std::min(x->min, y->min), std::max(x->max, y->max)};
  if (op == Le) return Range{x->max <= y->min ? 1 : 0, x->min <= y->max ? 1 : 0};
  if (op == Add) return Range{x->min + y->min, x->max + y->max};
  if (op == Sub) return Range{x->min - y->max, x->max - y->min};
  if (op == Shr && y->min == y->max && y->min >= 0 && y->min < 32) return Range{x->min >> y->min, x->max >> y->min};
  return {};
}

/// By term: the bounds of its values, if they are proven to be small integers.
Ranges find_ranges(const Body& body) {
  Ranges ranges;
  for (const Term& term : body.terms) {
    std::optional<Range> range;
    if (const auto* constant = term.as<term::Constant>()) {
      const double value = std::visit([](auto number) { return static_cast<double>(number); }, constant->value);
      if (std::abs(value) < 0x1p31 && value == std::trunc(value)) range = {std::lround(value), std::lround(value)};
    } else if (const auto* apply = term.as<term::Apply>()) {
      Ranges operands;
      for (const TermId operand : term.operands) operands.push_back(ranges[operand]);
      range = range_of(apply->op, operands);
      const bool divides = is_integer_division(apply->op, term.dtype) && operands[0] && operands[1] &&
                           operands[0]->min >= 0 && operands[1]->min > 0;
      if (divides) range = {0, apply->op == Div ? operands[0]->max / operands[1]->min : operands[1]->max - 1};
    }
    const Range all = integers_of(term.dtype);
    const bool is_narrow = term.dtype == DType::Bool || (is_integer(term.dtype) && byte_size(term.dtype) <= 2);
    const bool fits = range && range->min >= all.min && range->max <= all.max;
    ranges.push_back(fits ? range : is_narrow ? std::optional(all) : std::nullopt);
  }
  return ranges;
}

/// How many terms lie between the code and the result. Nothing if another one varies too, or if one could fault on a
/// value of the code that never occurs.
std::optional<int> steps_after(const Body& body, const Ranges& ranges, TermId code, TermId result, AxisSet varying) {
  std::vector<bool> is_between(result + 1);
  is_between[result] = true;
  int steps = 0;
  for (TermId id = result; id >= 0; --id) {
    const Term& term = body.terms[id];
    if (!is_between[id] || id == code || (term.axes & varying) == 0) continue;
    const auto* apply = term.as<term::Apply>();
    const auto* load = term.as<term::Load>();
    const auto* check = term.as<term::CheckedIndex>();
    const Range index = check != nullptr ? ranges[term.operands[0]].value_or(Range()) : Range();
    const bool is_safe = (apply != nullptr && !is_integer_division(apply->op, term.dtype)) ||
                         (load != nullptr && (axes_in(load->offset) & varying) == 0) ||
                         (index.min >= 0 && known_less(index.max, check->bound));
    if (!is_safe || term.guard != kNoTerm) return {};
    for (const TermId operand : term.operands) is_between[operand] = true;
    constexpr int kStepsOfGather = 8;
    steps += load != nullptr ? kStepsOfGather : 1;
  }
  return is_between[code] ? std::optional(steps) : std::nullopt;
}

}  // namespace

void fold_integers(Body& body) {
  const Ranges ranges = find_ranges(body);
  for (size_t id = 0; id < ranges.size(); ++id) {
    Term& term = body.terms[id];
    const auto is_constant = [&](TermId operand) { return body.terms[operand].as<term::Constant>() != nullptr; };
    const Range range = ranges[id].value_or(Range());
    if (!is_float(term.dtype) && range.min == range.max && std::ranges::all_of(term.operands, is_constant))
      term = {term::Constant{range.min}, term.dtype};
  }
}

void skip_exact_roundings(Body& body) {
  const Ranges ranges = find_ranges(body);
  for (Term& term : body.terms) {
    if (!term.applies(Cast) || term.dtype != DType::Float32) continue;
    const Term& narrow = body.terms[term.operands[0]];
    if (narrow.applies(Cast) && is_half(narrow.dtype) && ranges[term.operands[0]]) term.operands = narrow.operands;
  }
}

std::optional<SmallCode> find_small_code(const Body& body, TermId result, int axis, int steps_of_lookup) {
  const Ranges ranges = find_ranges(body);
  const AxisSet varying = AxisSet{1} << axis;
  // The earliest one saves the most.
  for (TermId id = 0; id < result; ++id) {
    const std::optional<Range>& range = ranges[id];
    const bool is_small = range && is_integer(body.terms[id].dtype) && range->max - range->min < SmallCode::kValues;
    if (!is_small || (body.terms[id].axes & varying) == 0) continue;
    if (steps_after(body, ranges, id, result, varying).value_or(0) > steps_of_lookup) return SmallCode{id, *range};
  }
  return {};
}

}  // namespace fusile
