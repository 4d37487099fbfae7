#include <algorithm>

#include "passes/passes.h"

namespace fusile {
namespace {

bool is_invariant_input(const Node& node) { return node.is<op::Input>() && node.as<op::Input>()->is_invariant; }

/// Whether equal operands give an equal value.
bool is_pure(Node node) {
  bool is_static = true;
  for_each_expr(node, [&](const Expr& expr) { is_static &= !expr.mentions(Role::Size); });
  const auto* call = node.as<op::Call>();
  return is_static && (call == nullptr || (!call->has_effects && call->sizes_bound.empty())) &&
         (!node.is<op::Input>() || is_invariant_input(node));
}

}  // namespace

bool has_invariant_inputs(const Graph& graph) { return std::ranges::any_of(graph.nodes, is_invariant_input); }

std::vector<bool> find_invariant(const Graph& graph) {
  std::vector<bool> invariant;
  for (const Node& node : graph.nodes)
    invariant.push_back(std::ranges::all_of(node.operands, [&](ValueId id) { return invariant[id]; }) && is_pure(node));
  return invariant;
}

}  // namespace fusile
