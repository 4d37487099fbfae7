#include "fuse/epilogue_bounds.h"

#include <algorithm>

#include "graph/prologues.h"

namespace fusile {

EpilogueBounds::EpilogueBounds(const Graph& graph)
    : graph_(graph), follows_(graph.size()), follows_alone_(graph.size()), ends_(graph.size()) {
  const std::vector<int> uses = count_uses(graph);
  std::vector<ValueId> product(graph.size(), -1);
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (is_blocked_sum(node)) product[value] = value;
    follows_[value] = is_blocked_sum(node);
    if (uses[value] == 0 || (!node.is<op::Apply>() && !node.is<op::View>())) continue;
    const auto product_in = [&](ValueId operand) { return uses[operand] == 1 ? product[operand] : -1; };
    for (const ValueId operand : node.operands) {
      product[value] = std::max(product[value], product_in(operand));
      if (follows_[operand] && element_count(graph[operand].sizes) == element_count(node.sizes)) follows_[value] = true;
    }
    follows_alone_[value] = follows_[value] && product[value] >= 0;
    for (ValueId operand : node.operands) {
      if (product_in(operand) < 0 || product_in(operand) == product[value]) continue;
      if (widens(graph, graph[operand])) operand = graph[operand].operands[0];
      ends_[base_of(graph, operand)] = true;
    }
  }
}

bool EpilogueBounds::is_stored_for(ValueId value, std::span<const ValueId> roots) const {
  const Node& node = graph_[value];
  // A kernel that may report a bad index cannot overlap its matrix instructions.
  if (node.is<op::Gather>()) {
    return std::ranges::any_of(roots, [&](ValueId root) {
      return follows_[root] && element_count(graph_[root].sizes).hint() > element_count(node.sizes).hint();
    });
  }
  // Unless all that reads them joins their kernel, the sums would be stored, in twice the bytes.
  return follows_alone_[value] && is_half(node.dtype) && (roots.size() > 1 || !follows_[roots[0]]);
}

}  // namespace fusile
