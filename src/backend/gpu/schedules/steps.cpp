#include "backend/gpu/schedules/steps.h"

#include <algorithm>

namespace fusile::gpu {

std::vector<TermId> stored_values(const Body& body) {
  std::vector<TermId> results;
  for (const Body::Store& store : body.stores) results.push_back(store.value);
  return results;
}

std::vector<TermId> results_of(const Body& body, const Stage& stage) {
  std::vector<TermId> results;
  for (const TermId reduction : stage.reductions) results.push_back(body.terms[reduction].operands[0]);
  for (const int store : stage.stores) results.push_back(body.stores[store].value);
  for (const int store : stage.column_totals) results.push_back(body.stores[store].value);
  return results;
}

std::vector<TermId> loads_behind(const Body& body, std::span<const TermId> results, std::span<const TermId> known) {
  std::vector<bool> needed(body.terms.size());
  for (const TermId result : results) needed[result] = true;
  std::vector<TermId> loads;
  for (auto id = static_cast<TermId>(body.terms.size()); id-- > 0;) {
    const Term& term = body.terms[id];
    if (!needed[id] || term.as<term::Reduce>() != nullptr || std::ranges::count(known, id) > 0) continue;
    if (term.as<term::Load>() != nullptr) loads.push_back(id);
    for (const TermId operand : term.operands) needed[operand] = true;
  }
  std::ranges::reverse(loads);
  return loads;
}

Position position_in(CodeBuilder& code, const Expr& vector, const Expr& count, int lanes) {
  const Reg mask = code.less(vector, count);
  // A name tells the simplifier the bound that the mask enforces.
  const Expr bounded = mask == kNoReg ? vector : code.name(code.index(vector), count);
  return {bounded * lanes + CodeBuilder::lane(lanes), mask};
}

void load_early(const Body& body, std::span<Emitter> steps, std::span<const TermId> results,
                std::span<const TermId> known, size_t most) {
  std::vector<TermId> loads = loads_behind(body, results, known);
  loads.resize(std::min(loads.size(), most / steps.size()));
  for (Emitter& step : steps) {
    for (const TermId load : loads) step.value(load);
  }
}

}  // namespace fusile::gpu
