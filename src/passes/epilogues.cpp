#include "passes/epilogues.h"

#include <algorithm>

#include "graph/dot.h"
#include "graph/prologues.h"

namespace fusile {
namespace {

/// No epilogue is followed further, so that the pass stays linear.
constexpr size_t kMostEpilogueNodes = 200;
/// Fewer totals would leave cores idle, since no two blocks share one.
constexpr int64_t kFewestTotals = 1 << 14;

bool are_as_large(const Node& left, const Node& right) {
  return element_count(left.sizes) == element_count(right.sizes);
}

bool takes_factors(const Node& node) { return node.is<op::Dot>() || node.is<op::Call>() || node.is<op::Attention>(); }

int work_in(const Node& node) { return node.is<op::Apply>() ? info(node.as<op::Apply>()->op).work : 0; }

}  // namespace

EpilogueFinder::EpilogueFinder(const Graph& graph) : graph_(graph), users_(graph.size()), is_seen_(graph.size()) {
  const std::vector<int> uses = count_uses(graph);
  for (ValueId value = 0; value < graph.size(); ++value) {
    for (const ValueId operand : graph[value].operands) {
      if (uses[value] > 0) users_[operand].push_back(value);
    }
  }
  for (const GraphSignature::Output& output : graph.signature.outputs) is_seen_[output.value] = true;
  for (const GraphSignature::Mutation& mutation : graph.signature.mutations) is_seen_[mutation.value] = true;
}

bool EpilogueFinder::is_in_memory(ValueId value) const {
  return is_seen_[value] || std::ranges::any_of(users_[value], [&](ValueId user) {
           return graph_[user].is<op::View>() ? is_in_memory(user) : takes_factors(graph_[user]);
         });
}

EpilogueFinder::Reach EpilogueFinder::follow(ValueId dot) const {
  Reach reach{{dot}};
  std::set<ValueId> unchanged{dot};
  // The library would add that bias in a pass of its own.
  if (graph_[dot].operands.size() > 2 && habits_of(graph_, graph_[dot]).adds_bias_apart) unchanged.clear();
  for (auto next = reach.values.begin(); next != reach.values.end() && reach.values.size() < kMostEpilogueNodes;
       ++next) {
    const ValueId value = *next;
    if (is_in_memory(value) && !unchanged.contains(value)) {
      reach.stored.insert(value);
      continue;
    }
    reach.keeps_product |= is_in_memory(value);
    for (const ValueId id : users_[value]) {
      const Node& user = graph_[id];
      if ((user.is<op::Apply>() || user.is<op::View>()) && are_as_large(user, graph_[value])) {
        reach.values.insert(id);
        if (unchanged.contains(value) && (user.is<op::View>() || widens(graph_, user))) unchanged.insert(id);
      } else if (user.is<op::Reduce>()) {
        reach.totals.insert(id);
      } else {
        reach.keeps_product |= !takes_factors(user);
      }
    }
  }
  return reach;
}

bool EpilogueFinder::add_sources(ValueId dot, const Reach& reach, Epilogue& epilogue) const {
  const Node& product = graph_[dot];
  const auto rank = [&](ValueId id) { return std::pair(depth_of(graph_, graph_[id]).hint(), -id); };
  int siblings = 1;
  std::set<ValueId> waiting = reach.values;
  for (size_t steps = 0; !waiting.empty() && steps < 2 * kMostEpilogueNodes; ++steps) {
    const ValueId value = waiting.extract(*waiting.rbegin()).value();
    const Node& node = graph_[value];
    if (value == dot || is_factory(node)) continue;
    if (node.is<op::Dot>()) {
      const bool is_sibling = base_of(graph_, node.operands[0]) == base_of(graph_, product.operands[0]) &&
                              rank(value).first == rank(dot).first;
      if (!is_sibling && !is_in_memory(value) && rank(value) < rank(dot)) return false;
      is_sibling ? ++siblings : epilogue.loaded_bytes += node.hinted_bytes();
    } else if (node.is<op::View>() ||
               (node.is<op::Apply>() && (reach.values.contains(value) || !is_in_memory(value)))) {
      epilogue.work += work_in(node);
      for (const ValueId operand : node.operands) {
        if (are_as_large(graph_[operand], node)) waiting.insert(operand);
      }
    } else {
      epilogue.loaded_bytes += node.hinted_bytes();
    }
  }
  // Each bears its share.
  epilogue.loaded_bytes /= siblings;
  epilogue.stored_bytes /= siblings;
  epilogue.work /= siblings;
  return true;
}

bool EpilogueFinder::fuses_totals(ValueId dot, const Reach& reach) const {
  const ProductShape shape = shape_of(graph_, graph_[dot]);
  const int64_t count = element_count(graph_[*reach.totals.begin()].sizes).hint();
  const auto is_alike = [&](ValueId total) { return element_count(graph_[total].sizes).hint() == count; };
  const bool runs_along_side = count == shape.batch * shape.rows || count == shape.batch * shape.columns;
  const bool has_one_pass = *reach.totals.begin() > *reach.values.rbegin();
  const bool is_stored = !reach.stored.empty() || reach.keeps_product;
  return runs_along_side && count >= kFewestTotals && has_one_pass && !is_stored &&
         std::ranges::all_of(reach.totals, is_alike);
}

std::optional<Epilogue> EpilogueFinder::find(ValueId dot) const {
  const Reach reach = follow(dot);
  if (reach.totals.empty() ? reach.stored.empty() : !fuses_totals(dot, reach)) return {};
  Epilogue epilogue{.keeps_product = reach.keeps_product, .is_totalled = !reach.totals.empty()};
  for (const ValueId value : reach.stored) epilogue.stored_bytes += graph_[value].hinted_bytes();
  return add_sources(dot, reach, epilogue) ? std::optional(epilogue) : std::nullopt;
}

}  // namespace fusile
