#include "support/hash.h"
#include "support/text.h"
#include "tune/tune.h"

namespace fusile::tune {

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
  return std::string(targets(device)->machine().hardware);
}

Replay replay(Graph graph, const Targets& targets, const Decisions& decisions, const Judge::Leaning& model,
              std::span<const RivalProducts> products) {
  Judge judge(decisions, model, {});
  Replay result{make_judged_plan(choose_products(std::move(graph), products, judge), targets, judge), decisions};
  result.plan.decisions = decisions;
  for (const auto& [id, question] : judge.questions()) {
    if (decisions.contains(id) && decisions.at(id).choice == Judge::choice(question.kind, question.went_together))
      result.unapplied.erase(id);
  }
  if (result.unapplied.empty()) return result;
  for (const Call& call : kernels_of(result.plan, targets).calls) {
    if (!call.changes.empty()) result.unapplied.erase(call.id);
  }
  return result;
}

}  // namespace fusile::tune
