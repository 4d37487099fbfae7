#include "passes/epilogues.h"

#include <algorithm>

#include "graph/dot.h"
#include "graph/prologues.h"

namespace fusile {
namespace {

/// No epilogue is followed further, so that the pass stays linear.
constexpr size_t kMostEpilogueNodes = 200;
/// A thread's code repeats the work for each of a hundred results, which takes long to compile: seconds, if it
/// were to draw random numbers.
constexpr int kMostEpilogueWork = 96;
/// Fewer totals would leave cores idle, since no two blocks share one.
constexpr int64_t kFewestTotals = 1 << 14;

bool are_as_large(const Node& left, const Node& right) {
  return element_count(left.sizes) == element_count(right.sizes);
}

bool takes_factors(const Node& node) { return node.is<op::Dot>() || node.is<op::Call>() || node.is<op::Attention>(); }

int work_in(const Node& node) { return node.is<op::Apply>() ? info(node.as<op::Apply>()->op).work : 0; }

bool is_reshape(const Graph& graph, const Node& view) {
  return flatten_index(view.as<op::View>()->map, graph[view.operands[0]].sizes) ==
         flatten_index(index_variables(Role::Dim, view.sizes), view.sizes);
}

/// Whether the reduction of a matrix product, which may have been reshaped, runs over just its columns or its rows.
bool totals_one_side(const Graph& graph, const Node& dot, const Node& total) {
  const std::vector<int>& dims = total.as<op::Reduce>()->dims;
  if (is_convolution(dot) || dims.empty() || dims.back() - dims.front() + 1 != std::ssize(dims)) return false;
  const Shape& sizes = graph[total.operands[0]].sizes;
  const Expr along = element_count({sizes.begin() + dims.front(), sizes.begin() + dims.back() + 1});
  const Expr after = element_count({sizes.begin() + dims.back() + 1, sizes.end()});
  return after == 1 ? along == dot.sizes.back() : after == dot.sizes.back() && along == dot.sizes.end()[-2];
}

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
      // Two products under one total might not share a kernel, and would then be stored whole.
      if (epilogue.is_totalled) return false;
      if (!is_sibling && !is_in_memory(value) && rank(value) < rank(dot)) return false;
      is_sibling ? ++siblings : epilogue.loaded_bytes += node.hinted_bytes();
    } else if (node.is<op::View>() || (node.is<op::Apply>() && (value > dot || !is_in_memory(value)))) {
      // What comes after the product joins its kernel even if it is stored too, as a dropout's mask is.
      epilogue.work += work_in(node);
      epilogue.can_overlap &= !node.is<op::Apply>() || !is_long(node.as<op::Apply>()->op, node.dtype);
      for (const ValueId operand : node.operands) {
        if (are_as_large(graph_[operand], node)) waiting.insert(operand);
      }
    } else {
      epilogue.loaded_bytes += node.hinted_bytes();
      epilogue.can_overlap &= !node.is<op::Gather>();
    }
  }
  // Each bears its share.
  epilogue.loaded_bytes /= siblings;
  epilogue.stored_bytes /= siblings;
  epilogue.work /= siblings;
  return true;
}

bool EpilogueFinder::fuses_totals(ValueId dot, const Reach& reach) const {
  const Node& total = graph_[*reach.totals.begin()];
  const auto keeps_order = [&](ValueId value) {
    return !graph_[value].is<op::View>() || is_reshape(graph_, graph_[value]);
  };
  const bool has_one_pass = reach.totals.size() == 1 && *reach.totals.begin() > *reach.values.rbegin();
  const bool is_stored = !reach.stored.empty() || reach.keeps_product;
  return has_one_pass && !is_stored && element_count(total.sizes).hint() >= kFewestTotals &&
         totals_one_side(graph_, graph_[dot], total) && std::ranges::all_of(reach.values, keeps_order);
}

std::optional<Epilogue> EpilogueFinder::find(ValueId dot) const {
  const Reach reach = follow(dot);
  if (reach.totals.empty() ? reach.stored.empty() : !fuses_totals(dot, reach)) return {};
  Epilogue epilogue{.keeps_product = reach.keeps_product, .is_totalled = !reach.totals.empty()};
  const std::vector<ValueId>& operands = graph_[dot].operands;
  const bool adds_matrix = operands.size() > 2 && are_as_large(graph_[base_of(graph_, operands[2])], graph_[dot]);
  epilogue.can_overlap = !epilogue.is_totalled && !adds_matrix;
  for (const ValueId value : reach.stored) epilogue.stored_bytes += graph_[value].hinted_bytes();
  return add_sources(dot, reach, epilogue) && epilogue.work <= kMostEpilogueWork ? std::optional(epilogue)
                                                                                 : std::nullopt;
}

}  // namespace fusile
