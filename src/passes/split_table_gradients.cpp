// Where layers share a learnt bias, autograd adds up the gradients of their scores before it scatters them:
//
//     scatter(zeros, sum(first + second))    becomes    scatter(scatter(zeros, sum(first)), sum(second))
//
// Each of those is then a kernel of one layer's attention, and nothing is stored for each score.

#include <algorithm>

#include "passes/attention_match.h"
#include "passes/passes.h"

namespace fusile {
namespace {

bool is_linear(const Graph& graph, const Node& node) {
  const auto* reduce = node.as<op::Reduce>();
  return node.is<op::View>() || node.applies(ScalarOp::Copy) ||
         (reduce != nullptr && reduce->combine == ScalarOp::Add) ||
         (node.applies(ScalarOp::Cast) && is_float(node.dtype) && is_float(graph[node.operands[0]].dtype));
}

/// A term of a sum, and then the linear nodes that it goes through.
using Path = std::vector<ValueId>;

std::vector<Path> terms_of(const Graph& graph, std::span<const ValueId> powers, std::span<const int> uses,
                           ValueId value) {
  const Node& node = graph[value];
  const auto of = [&](int position) { return terms_of(graph, powers, uses, node.operands[position]); };
  if (powers[value] == kNoPower || uses[value] > 1) return {{value}};
  const auto power = [&](int position) { return powers[node.operands[position]]; };
  if (node.applies(ScalarOp::Add) && power(0) != power(1) && std::min(power(0), power(1)) != kNoPower) {
    std::vector<Path> terms = of(0);
    std::ranges::move(of(1), std::back_inserter(terms));
    return terms;
  }
  if (!is_linear(graph, node)) return {{value}};
  std::vector<Path> terms = of(0);
  for (Path& term : terms) term.push_back(value);
  return terms;
}

}  // namespace

Graph& split_table_gradients(Graph& graph, Matmul wish) {
  const auto is_candidate = [&](const Node& node) { return adds_many(graph, node, wish); };
  if (wish == Matmul::Library || std::ranges::none_of(graph.nodes, is_candidate)) return graph;
  const std::vector<ValueId> powers = find_powers(graph, find_scores(graph));
  const std::vector<int> uses = count_uses(graph);

  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           if (!is_candidate(graph[value])) return {};
           const std::vector<Path> terms = terms_of(graph, powers, uses, graph[graph[value].operands[1]].operands[0]);
           if (terms.size() == 1) return {};
           ValueId table = node.operands[0];
           for (const Path& path : terms) {
             ValueId term = out.renamed(path[0]);
             for (const ValueId step : std::span(path).subspan(1))
               term = out.add({graph[step].op, graph[step].dtype, graph[step].device, graph[step].sizes, {term}});
             Node updates = out[node.operands[1]];
             updates.operands[0] = term;
             table = out.add({node.op, node.dtype, node.device, node.sizes, {table, out.add(std::move(updates))}});
           }
           return table;
         });
}

}  // namespace fusile
