#include "frontend/aten/lowering.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "frontend/aten/domains.h"
#include "frontend/aten/foreach.h"
#include "frontend/aten/rules.h"
#include "support/error.h"
#include "support/overloaded.h"

namespace fusile::aten {
namespace {

using Table = std::map<std::string, Rule, std::less<>>;

void add_rule(Table& table, const Rule& rule) {
  std::istringstream names{std::string(rule.operators)};
  for (std::string name; names >> name;) {
    if (name.find('.') == std::string::npos) name += ".default";
    FUSILE_CHECK(table.emplace(name, rule).second, name, " has two rules");
  }
}

const Table& rules() {
  static const Table table = [] {
    Table all;
    using enum Recomputation;
    const auto add = [&](Recomputation recomputation, std::initializer_list<Rules (*)()> families) {
      for (const auto family : families) {
        for (const Rule& rule : family()) add_rule(all, {rule.operators, rule.compute, recomputation});
      }
    };
    add(Cheap,
        {activation_rules, activation_backward_rules, arithmetic_rules, concat_rules, factory_rules, indexing_rules,
         logic_rules, math_rules, reduction_rules, softmax_rules, softmax_backward_rules, view_rules});
    add(Costly, {loss_rules, normalization_rules, normalization_backward_rules, pooling_rules, pooling_backward_rules,
                 random_rules, scan_rules, scatter_rules, sorting_rules, upsampling_rules});
    add(Unfused, {matmul_rules});
    return all;
  }();
  return table;
}

Values compute(const Rule& rule, const Call& call) {
  if (std::ranges::all_of(call.results(), is_empty, &TensorMeta::sizes)) return {};
  return std::visit(Overloaded{[](Value one) { return Values{one}; }, [](Values many) { return many; }},
                    rule.compute(call));
}

std::optional<std::vector<ValueId>> lower_each(GraphBuilder& graph, const Operator& call) {
  std::vector<ValueId> results;
  for (size_t position = 0; position < call.results.size(); ++position) {
    const std::optional<std::vector<ValueId>> item = lower(graph, item_of(call, position));
    if (!item) return std::nullopt;
    results.push_back(item->front());
  }
  return results;
}

}  // namespace

bool has_lowering(std::string_view name) { return rules().contains(name) || is_foreach(name); }

std::map<std::string, Recomputation> lowered_operators() {
  std::map<std::string, Recomputation> all;
  for (const std::string& name : foreach_operators()) all[name] = Recomputation::Costly;
  for (const auto& [name, rule] : rules()) all[name] = rule.recomputation;
  return all;
}

std::optional<std::vector<ValueId>> lower(GraphBuilder& graph, const Operator& call) {
  if (is_foreach(call.name)) return lower_each(graph, call);
  const auto found = rules().find(call.name);
  if (found == rules().end() || !is_in_domain(call)) return std::nullopt;
  try {
    const Values values = compute(found->second, Call(graph, call));
    std::vector<ValueId> results;
    for (const TensorMeta& meta : call.results) {
      results.push_back(is_empty(meta.sizes) ? graph.constant(int64_t{0}, meta.dtype, meta.device, meta.sizes)
                                             : values.at(results.size()).to(meta.dtype).broadcast(meta.sizes).id());
    }
    return results;
  } catch (const Declined&) {
    return std::nullopt;
  }
}

}  // namespace fusile::aten
