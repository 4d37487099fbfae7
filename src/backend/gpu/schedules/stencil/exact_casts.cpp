#include "backend/gpu/schedules/stencil/exact_casts.h"

#include <algorithm>

namespace fusile::gpu {
namespace {

using enum ScalarOp;

/// Whether a float32 term is always a value of the narrow dtype.
bool is_exact_in(const Body& body, TermId id, DType narrow, int depth = 4) {
  const Term& term = body.terms[id];
  if (const auto* constant = term.as<term::Constant>()) return convert(constant->value, narrow) == constant->value;
  if (term.applies(Cast)) return body.terms[term.operands[0]].dtype == narrow;
  const auto is_exact = [&](TermId operand) { return is_exact_in(body, operand, narrow, depth - 1); };
  return depth > 0 && (term.applies(Min) || term.applies(Max) || term.applies(Abs)) &&
         std::ranges::all_of(term.operands, is_exact);
}

/// A float32 term with the value of a narrow one, if that takes no cast. It may be padded.
std::optional<TermId> before_rounding(Body& body, TermId id) {
  const Term term = body.terms[id];
  if (term.applies(Cast)) {
    const TermId wide = term.operands[0];
    return body.terms[wide].dtype == DType::Float32 && is_exact_in(body, wide, term.dtype) ? std::optional(wide)
                                                                                           : std::nullopt;
  }
  if (!term.applies(Select)) return {};
  for (const int side : {1, 2}) {
    const auto* fill = body.terms[term.operands[3 - side]].as<term::Constant>();
    if (fill == nullptr) continue;
    const term::Constant wide_fill = *fill;
    const std::optional<TermId> wide = before_rounding(body, term.operands[side]);
    if (!wide) return {};
    Term choice{term.op, DType::Float32, term.operands};
    choice.operands[side] = *wide;
    choice.operands[3 - side] = body.add({wide_fill, DType::Float32});
    return body.add(std::move(choice));
  }
  return {};
}

}  // namespace

Body without_exact_casts(const Body& body) {
  Body result = body;
  result.terms.clear();
  std::vector<TermId> renamed;
  for (Term term : body.terms) {
    for (TermId& operand : term.operands) operand = renamed[operand];
    if (term.guard != kNoTerm) term.guard = renamed[term.guard];
    const bool widens =
        term.applies(Cast) && term.dtype == DType::Float32 && is_half(result.terms[term.operands[0]].dtype);
    const std::optional<TermId> wide = widens ? before_rounding(result, term.operands[0]) : std::nullopt;
    // A cast that changes nothing stays, so that a product can still tell that its factor is narrow.
    if (wide) term.operands[0] = *wide;
    renamed.push_back(result.add(std::move(term)));
  }
  for (Body::Store& store : result.stores) store.value = renamed[store.value];
  find_depths(result);
  return result;
}

}  // namespace fusile::gpu
