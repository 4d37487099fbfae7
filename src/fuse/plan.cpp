#include "fuse/plan.h"

#include <map>
#include <set>

#include "fuse/merge.h"
#include "fuse/roots.h"

namespace fusile {
namespace {

/// The user's operators behind some values, in program order. Views and constants do no work, and are shared
/// between operators, so they are left out.
std::vector<std::string> operator_names(const Graph& graph, const std::vector<ValueId>& values) {
  std::set<int> origins;
  for (const ValueId value : values) {
    const bool works = !graph[value].is<op::View>() && !graph[value].is<op::Constant>();
    if (works && graph[value].origin >= 0) origins.insert(graph[value].origin);
  }
  std::vector<std::string> names;
  for (const int origin : origins) names.push_back(graph.origins[origin]);
  if (names.empty()) names.emplace_back("copy");
  return names;
}

/// Keeps one storage for each block of memory that the plan touches. Values that are never stored have none.
void collect_storages(Plan& plan, const Layouts& layouts) {
  std::vector<StorageId> renamed(layouts.storages.size(), -1);
  const auto keep = [&](Place& place) {
    StorageId& id = renamed[layouts.storages[place.storage].memory];
    if (id < 0) {
      id = static_cast<StorageId>(plan.storages.size());
      plan.storages.push_back(layouts.storages[place.storage]);
    }
    place.storage = id;
  };
  for (Plan::Step& step : plan.steps) {
    if (auto* call = std::get_if<Plan::CallStep>(&step)) {
      for (Place& place : call->operands) keep(place);
      for (Plan::CallStep::Result& result : call->results) keep(result.place);
    } else {
      for (Place& place : std::get<Plan::KernelStep>(step).buffers) keep(place);
    }
  }
  for (Place& place : plan.outputs) keep(place);
}

}  // namespace

Plan make_plan(Graph graph, const Targets& targets) {
  const Layouts layouts = assign_layouts(graph);
  const std::vector<bool> roots = choose_roots(graph, layouts, targets);
  Fusion fusion = merge_roots(graph, layouts, roots, targets);

  std::map<ValueId, std::vector<Plan::CallStep::Result>> results;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const auto* result = graph[value].as<op::Result>();
    if (result == nullptr || layouts.places[value].storage < 0) continue;
    results[graph[value].operands[0]].push_back({result->position, layouts.places[value], result->may_alias});
  }

  Plan plan{.outputs = layouts.outputs, .refusals = std::move(fusion.refusals)};
  const Extractor extractor(graph, layouts, roots);
  std::map<const Plan::Source*, int> sources;
  for (FusedStep& step : fusion.steps) {
    if (step.source == nullptr) {
      const ValueId call = step.values[0];
      plan.steps.emplace_back(Plan::CallStep{*graph[call].as<op::Call>(), layouts.calls.at(call), results[call]});
      continue;
    }
    const auto [source, is_new] = sources.try_emplace(step.source.get(), static_cast<int>(plan.sources.size()));
    if (is_new) plan.sources.push_back(*step.source);
    plan.steps.emplace_back(Plan::KernelStep{source->second, std::move(step.buffers), std::move(step.sizes),
                                             operator_names(graph, extractor.cone_of(step.values).computed)});
  }
  collect_storages(plan, layouts);
  return plan;
}

}  // namespace fusile
