#include "graph/dot.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

namespace fusile {

Graph& avoid_libraries(Graph& graph) {
  std::map<ValueId, std::vector<ValueId>> inlined;
  graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
    const auto* result = node.as<op::Result>();
    const ValueId call = result != nullptr ? graph[value].operands[0] : value;
    if (result == nullptr || !graph[call].is<op::Call>() || graph[call].regions.empty()) return {};
    const Graph& region = *graph[call].regions[0];
    if (!inlined.contains(call)) inlined[call] = out.inline_region(region, graph[call]);
    for (size_t k = 0; k < region.signature.outputs.size(); ++k) {
      if (region.signature.outputs[k].storage == result->position) return inlined[call][k];
    }
    return {};
  });
  for (Node& node : graph.nodes) {
    auto* dot = std::get_if<op::Dot>(&node.op);
    const bool is_transposed = dot != nullptr && dot->window && dot->window->output_padding;
    if (dot != nullptr && !is_transposed && dot->alpha != 0 && has_finite_scale(node) && depth_of(graph, node) != 0)
      dot->fallback.reset();
  }
  return graph;
}

}  // namespace fusile
