#include "autotune/autotune.h"
#include "support/hash.h"
#include "support/text.h"

namespace fusile::autotune {

std::string identity_of(const Graph& graph) {
  Graph anywhere = graph;
  for (Node& node : anywhere.nodes) node.device.index = 0;
  std::string identity = to_text(anywhere);
  // The text has the symbols, and these are what they were timed at.
  for (const Node& node : graph.nodes) {
    if (node.is<op::Input>()) identity += text(join(hinted(node.sizes)), '\n');
  }
  return fingerprint(identity);
}

std::string hardware_of(const Graph& graph, const Targets& targets) {
  // Beside a GPU, the CPU computes a few scalars at most.
  const auto is_elsewhere = [](const Node& node) {
    return node.device != kHost &&
           (node.is<op::Apply>() || node.is<op::View>() || node.is<op::Dot>() || accumulates(node));
  };
  const auto found = std::ranges::find_if(graph.nodes, is_elsewhere);
  return targets(found == graph.nodes.end() ? kHost : found->device)->info().hardware;
}

Replay replay(Graph graph, const CompileOptions& options, const Decisions& decisions,
              const FusionPolicy::ForcedChoices& model) {
  FusionPolicy policy(decisions, model, {});
  Replay result{make_plan_with(policy, std::move(graph), options), decisions};
  result.plan.decisions = decisions;
  for (const auto& [id, choice] : policy.choices()) {
    if (decisions.contains(id) && decisions.at(id).choice == FusionPolicy::label(choice.kind, choice.is_fused))
      result.unapplied.erase(id);
  }
  if (result.unapplied.empty()) return result;
  for (const TimedKernel& call : kernels_of(result.plan, options.targets).calls) {
    if (!call.changes.empty()) result.unapplied.erase(call.id);
  }
  return result;
}

}  // namespace fusile::autotune
