#include "kernel/patterns/stages.h"

#include <algorithm>
#include <utility>

#include "kernel/patterns/accesses.h"

namespace fusile {
namespace {

/// Keeping a value costs a store and a load, or registers. Less work than this is done again instead.
constexpr int kWorkWorthKeeping = 4;
constexpr int kNever = -1;

/// Decides, pass by pass, which terms come from an earlier pass.
class Keeper {
 public:
  Keeper(const Body& body, std::vector<Stage>& passes)
      : body_(body),
        passes_(passes),
        first_pass_(body.terms.size(), kNever),
        last_pass_(first_pass_),
        kept_(body.terms.size()) {}

  void require(TermId id, int pass) {
    if (!varies_along_row(id) || std::exchange(last_pass_[id], pass) == pass) return;
    if (first_pass_[id] == kNever) {
      first_pass_[id] = pass;
    } else if (kept_[id] || is_worth_keeping(id)) {
      if (!kept_[id]) passes_[first_pass_[id]].keeps.push_back(id);
      kept_[id] = true;
      passes_[pass].reuses.push_back(id);
      return;
    }
    for (const TermId operand : body_.terms[id].operands) require(operand, pass);
  }

 private:
  bool varies_along_row(TermId id) const { return (body_.terms[id].axes & body_.reduced_axes()) != 0; }

  bool is_worth_keeping(TermId id) const {
    const Term& term = body_.terms[id];
    // The operand of a widening cast takes less room.
    if (term.applies(ScalarOp::Cast) && byte_size(body_.terms[term.operands[0]].dtype) < byte_size(term.dtype)) {
      return false;
    }
    return budget_left(id, kWorkWorthKeeping) <= 0;
  }

  /// What remains of `budget` after computing the term from those that are kept.
  int budget_left(TermId id, int budget) const {
    if (budget <= 0 || kept_[id] || !varies_along_row(id)) return budget;
    const Term& term = body_.terms[id];
    if (term.as<term::Load>() != nullptr) return 0;
    budget -= std::max(work_of(term), 1);
    for (const TermId operand : term.operands) budget = budget_left(operand, budget);
    return budget;
  }

  const Body& body_;
  std::vector<Stage>& passes_;
  std::vector<int> first_pass_;
  std::vector<int> last_pass_;
  std::vector<bool> kept_;
};

}  // namespace

Stages split_into_stages(const Body& body) {
  Stages stages;
  const auto pass = [&](int number) -> Stage& {
    if (number >= stages.passes.size()) stages.passes.resize(number + 1);
    return stages.passes[number];
  };
  for (TermId id = 0; id < body.terms.size(); ++id) {
    if (body.terms[id].as<term::Reduce>() != nullptr) pass(body.terms[id].stage - 1).reductions.push_back(id);
  }
  const int after_reductions = static_cast<int>(stages.passes.size());
  for (int id = 0; id < body.stores.size(); ++id) {
    const Body::Store& store = body.stores[id];
    if (store.totals_columns()) {
      pass(body.terms[store.value].stage).column_totals.push_back(id);
    } else if ((store.axes & body.reduced_axes()) == 0) {
      stages.row_stores.push_back(id);
    } else {
      // A store that overwrites an input waits until no other pass reads it.
      const bool overwrites = body.buffers[store.buffer].shares_memory;
      pass(overwrites ? after_reductions : body.terms[store.value].stage).stores.push_back(id);
    }
  }

  Keeper keeper(body, stages.passes);
  for (int number = 0; number < stages.passes.size(); ++number) {
    for (const TermId id : stages.passes[number].reductions) keeper.require(body.terms[id].operands[0], number);
    for (const int id : stages.passes[number].column_totals) keeper.require(body.stores[id].value, number);
    for (const int id : stages.passes[number].stores) keeper.require(body.stores[id].value, number);
  }
  return stages;
}

}  // namespace fusile
