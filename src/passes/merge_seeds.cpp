#include <map>
#include <utility>

#include "graph/rewrite.h"
#include "passes/passes.h"

namespace fusile {

Graph& merge_seeds(Graph& graph) {
  const auto draws = [&](const Node& node) { return node.is<op::Call>() && node.as<op::Call>()->draws_seeds; };
  struct Seeds {
    Expr count = 0;
    Expr taken = 0;
    ValueId all = -1;
  };
  std::map<Device, Seeds> by_device;
  for (const Node& node : graph.nodes) {
    if (node.is<op::Result>() && draws(graph[node.operands[0]])) by_device[node.device].count += node.sizes[0];
  }
  if (by_device.empty()) return graph;

  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           // A call is made again where its result is, if that is its device's first.
           if (draws(node)) return out.constant(int64_t{0}, DType::Int64, kHost, {});
           if (!node.is<op::Result>() || !draws(graph[graph[value].operands[0]])) return {};
           auto& [count, taken, all] = by_device.at(node.device);
           if (all < 0)
             all = out.result(out.add(graph[graph[value].operands[0]]), node.dtype, node.device, {count}, {0, {1}});
           return out.slice(all, 0, std::exchange(taken, taken + node.sizes[0]), node.sizes[0]);
         });
}

}  // namespace fusile
