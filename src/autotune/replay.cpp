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
  std::map<Device::Kind, Device> devices;
  for (const Node& node : graph.nodes) {
    if (node.is<op::Apply>() || node.is<op::View>() || accumulates(node))
      devices.try_emplace(node.device.kind, node.device);
  }
  // Beside a GPU, the CPU computes a few scalars at most.
  const Device device = devices.empty() ? Device{} : devices.rbegin()->second;
  return std::string(targets(device)->info().hardware);
}

Replay replay(Graph graph, const Targets& targets, const Decisions& decisions, const FusionPolicy::ForcedChoices& model,
              std::span<const RivalProducts> products) {
  FusionPolicy policy(decisions, model, {});
  Replay result{make_judged_plan(choose_products(std::move(graph), products, policy), targets, policy), decisions};
  result.plan.decisions = decisions;
  for (const auto& [id, choice] : policy.choices()) {
    if (decisions.contains(id) && decisions.at(id).choice == FusionPolicy::label(choice.kind, choice.is_fused))
      result.unapplied.erase(id);
  }
  if (result.unapplied.empty()) return result;
  for (const TimedKernel& call : kernels_of(result.plan, targets).calls) {
    if (!call.changes.empty()) result.unapplied.erase(call.id);
  }
  return result;
}

}  // namespace fusile::autotune
