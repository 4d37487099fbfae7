#include "graph/rewrite.h"

#include <algorithm>

namespace fusile {

Graph Rewriter::run(const Graph& graph, const Replace& replace, const std::vector<ValueId>& order) {
  Rewriter out(graph.origins);
  out.renamed_.resize(graph.size());
  const auto rename = [&](ValueId& value) { value = out.renamed_[value]; };
  for (ValueId position = 0; position < (order.empty() ? graph.size() : std::ssize(order)); ++position) {
    const ValueId value = order.empty() ? position : order[position];
    Node node = graph[value];
    std::ranges::for_each(node.operands, rename);
    out.credit_to(node.origin);
    const std::optional<ValueId> other = replace(out, value, node);
    if (other && graph[value].eager_strides) out.prefer_strides(*other, *graph[value].eager_strides);
    out.renamed_[value] = other ? *other : out.add(std::move(node));
  }
  GraphSignature& signature = out.signature() = graph.signature;
  for (GraphSignature::Output& output : signature.outputs) {
    rename(output.value);
    if (output.input) rename(*output.input);
  }
  for (auto& [input, value] : signature.mutations) {
    rename(input);
    rename(value);
  }
  std::ranges::for_each(signature.probes, rename);
  return std::move(out).finish();
}

std::vector<ValueId> Rewriter::inline_region(const Graph& region, const Node& old) {
  const std::vector<int> uses = count_uses(region);
  std::vector<ValueId> copies(region.size());
  for (ValueId value = 0; value < region.size(); ++value) {
    if (uses[value] == 0) continue;
    Node node = region[value];
    for (ValueId& operand : node.operands) operand = copies[operand];
    const auto* input = node.as<op::Input>();
    copies[value] = input != nullptr ? renamed(old.operands[input->position]) : add(std::move(node));
  }
  std::vector<ValueId> outputs;
  for (const GraphSignature::Output& output : region.signature.outputs) outputs.push_back(copies[output.value]);
  return outputs;
}

Graph without_dead_nodes(const Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  std::vector<bool> is_live(uses.begin(), uses.end());
  for (const GraphSignature::Mutation& mutation : graph.signature.mutations) is_live[mutation.input] = true;
  std::vector<ValueId> live;
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (is_live[value]) live.push_back(value);
  }
  return Rewriter::run(
      graph, [](Rewriter& /*out*/, ValueId /*value*/, Node& /*node*/) { return std::nullopt; }, live);
}

}  // namespace fusile
