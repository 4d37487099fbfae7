#include "kernel/body/concat_splits.h"

#include <algorithm>
#include <bit>

#include "kernel/patterns/accesses.h"

namespace fusile {
namespace {

constexpr size_t kMaxParts = 4;
/// How many consecutive points a part of average length must have.
constexpr int64_t kMinRun = 16;

/// The index that must not be negative, if the term chooses between two values that both take work.
const Expr* test_of(const Body& body, const Term& term) {
  if (!term.applies(ScalarOp::Select)) return nullptr;
  const auto is_constant = [&](TermId operand) { return body.terms[operand].as<term::Constant>() != nullptr; };
  const auto* test = body.terms[term.operands[0]].as<term::NonNegative>();
  return test != nullptr && std::ranges::none_of(term.operands, is_constant) ? &test->value : nullptr;
}

/// The axis that a test cuts, and where, if it is `axis >= edge`.
std::optional<std::pair<int, Expr>> cut_of(const Body& body, const Expr* test) {
  if (test == nullptr || test->mentions(Role::Data) || !std::has_single_bit(axes_in(*test))) return {};
  const int axis = std::countr_zero(axes_in(*test));
  const std::optional<Linear> linear = linear_in(*test, body.variable(axis));
  if (!linear || linear->coefficient != 1) return {};
  return std::pair(axis, -linear->rest);
}

/// Whether the edges are proven to rise from 0 to the extent, at every size.
bool tile_their_axis(const Body& body, const ConcatSplits& splits) {
  for (size_t part = 0; part < splits.part_count(); ++part) {
    if (!known_at_most(0, splits.length(part))) return false;
  }
  return splits.edges.front() == 0 && splits.edges.back() == body.axes[splits.axis].extent;
}

bool have_long_runs(const Body& body, const ConcatSplits& splits) {
  const std::vector<int> order = memory_order(body);
  const std::span inner(std::ranges::find(order, splits.axis), order.end());
  return element_count(extents(body, inner)).hint() / static_cast<int64_t>(splits.part_count()) >= kMinRun;
}

}  // namespace

bool ConcatSplits::are_even() const {
  for (size_t part = 1; part < part_count(); ++part) {
    if (length(part) != length(0)) return false;
  }
  return true;
}

std::optional<ConcatSplits> find_concat_splits(const Body& body) {
  if (!body.is_pointwise()) return {};
  std::optional<ConcatSplits> splits;
  for (const Term& term : body.terms) {
    const auto cut = cut_of(body, test_of(body, term));
    if (!cut) continue;
    const auto& [axis, edge] = *cut;
    if (!splits) splits = {axis, {0, body.axes[axis].extent}};
    if (splits->axis == axis && std::ranges::count(splits->edges, edge) == 0)
      splits->edges.insert(splits->edges.end() - 1, edge);
  }
  if (!splits || splits->part_count() < 2 || splits->part_count() > kMaxParts) return {};
  std::ranges::stable_sort(splits->edges, {}, &Expr::hint);
  return tile_their_axis(body, *splits) && have_long_runs(body, *splits) ? splits : std::nullopt;
}

}  // namespace fusile
