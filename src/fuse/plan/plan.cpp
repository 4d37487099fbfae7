#include "fuse/plan/plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "fuse/extract.h"
#include "fuse/plan/families.h"
#include "fuse/plan/probes.h"
#include "kernel/body/concat_splits.h"
#include "support/text.h"

namespace fusile {
namespace {

/// Sets the user's operators behind some values, in program order. Views and constants do no work, and are shared
/// between operators, so they are left out.
void credit(Plan::KernelStep& step, const Graph& graph, const std::vector<ValueId>& values) {
  std::set<int> origins;
  for (const ValueId value : values) {
    const bool works = !graph[value].is<op::View>() && !graph[value].is<op::Constant>();
    if (works && graph[value].origin >= 0) origins.insert(graph[value].origin);
  }
  for (const int origin : origins) {
    step.ops.push_back(graph.origins[origin].name);
    step.origins.push_back(graph.origins[origin].number);
  }
  if (step.ops.empty()) step.ops.emplace_back("copy");
}

/// Turns the launches of a fusion into the steps of a plan.
class PlanWriter {
 public:
  PlanWriter(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots)
      : graph_(graph),
        assignment_(assignment),
        extractor_(graph, assignment, roots),
        probes_(graph, assignment),
        plan_{.outputs = assignment.outputs, .asserts = graph.signature.asserts} {
    for (ValueId value = 0; value < graph.size(); ++value) {
      const auto* result = graph[value].as<op::Result>();
      if (result == nullptr || assignment.places[value].storage < 0) continue;
      results_[graph[value].operands[0]].push_back({result->position, assignment.places[value], result->may_alias});
    }
  }

  void add(const Fusion& fusion, const std::vector<int>& launch) {
    if (const FusedStep& step = fusion.steps[launch[0]]; step.source == nullptr) {
      const ValueId call = step.values[0];
      const int origin = graph_[call].origin < 0 ? -1 : graph_.origins[graph_[call].origin].number;
      probes_.after_call(call, plan_);
      plan_.steps.emplace_back(
          Plan::CallStep{*graph_[call].as<op::Call>(), assignment_.calls.at(call), results_[call], origin});
      return;
    }
    std::vector<FusedStep> members;
    std::vector<ValueId> values;
    for (const int position : launch) {
      const FusedStep& step = fusion.steps[position];
      values.insert(values.end(), step.values.begin(), step.values.end());
      for (const std::shared_ptr<Source>& part : parts_of(step)) members.emplace_back(step).source = part;
    }
    std::ranges::sort(values);
    Plan::KernelStep step = members.size() == 1 ? alone(members[0]) : together(members);
    credit(step, graph_, extractor_.backward_slice(values).computed);
    if (step.origins.empty()) step.origins = {assignment_.origin_of(graph_, values.back()).number};
    probes_.after_kernel(values, step.buffers, plan_);
    plan_.steps.emplace_back(std::move(step));
  }

  Plan finish(std::vector<RefusedFusion> refusals) && {
    plan_.refusals = std::move(refusals);
    std::vector<StorageId> memories;
    for (const Version& version : assignment_.storages) memories.push_back(version.memory);
    collect_storages(plan_, {assignment_.storages.begin(), assignment_.storages.end()}, memories);
    return std::move(plan_);
  }

 private:
  /// A kernel for each part between the splits of a Cat, if the work that this saves is worth their code.
  const std::vector<std::shared_ptr<Source>>& parts_of(const FusedStep& step) {
    const auto [known, is_new] = parts_.try_emplace(step.source.get());
    if (!is_new) return known->second;
    const Body& whole = step.source->body;
    if (find_concat_splits(whole) && step.seconds > 2 * whole.target->launch_seconds) {
      for (Body& body : analyse_parts(step.source->group, whole.target)) {
        std::optional<Pattern> pattern = pattern_of(body);
        known->second.push_back(std::make_shared<Source>(Source{{}, std::move(body), std::move(pattern)}));
      }
    }
    if (known->second.empty()) known->second.push_back(step.source);
    return known->second;
  }

  Plan::KernelStep alone(const FusedStep& step) {
    const auto [source, is_new] = sources_.try_emplace(step.source.get(), static_cast<int>(plan_.kernels.size()));
    if (is_new) plan_.kernels.push_back({{{step.source->body}}});
    return {source->second, step.buffers, step.sizes};
  }

  Plan::KernelStep together(std::span<const FusedStep> members) {
    auto [bundle, buffers, sizes] = bundle_up(members);
    const auto [source, is_new] = bundles_.try_emplace(to_text(bundle), static_cast<int>(plan_.kernels.size()));
    if (is_new) plan_.kernels.push_back(std::move(bundle));
    return {source->second, std::move(buffers), std::move(sizes)};
  }

  const Graph& graph_;
  const BufferAssignment& assignment_;
  Extractor extractor_;
  ProbeFinder probes_;
  Plan plan_;
  std::map<ValueId, std::vector<Plan::CallStep::Result>> results_;
  std::map<const Source*, std::vector<std::shared_ptr<Source>>> parts_;
  std::map<const Source*, int> sources_;
  std::map<std::string, int> bundles_;
};

}  // namespace

std::vector<bool> Plan::written_by(const KernelStep& step) const {
  std::vector<bool> written;
  for (const auto& [body, members, assumptions] : kernels[step.kernel].families) {
    for (size_t i = 0; i < members * body.buffers.size(); ++i)
      written.push_back(body.buffers[i % body.buffers.size()].written);
  }
  return written;
}

void collect_storages(Plan& plan, std::vector<Storage> storages, std::span<const StorageId> memories) {
  plan.storages.clear();
  std::vector<StorageId> renamed(storages.size(), -1);
  const auto keep = [&](Place& place) {
    StorageId& id = renamed[memories[place.storage]];
    if (id < 0) {
      id = static_cast<StorageId>(plan.storages.size());
      plan.storages.push_back(std::move(storages[memories[place.storage]]));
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
  for (Plan::Probe& probe : plan.probes) keep(probe.place);
}

Plan write_plan(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots,
                const Fusion& fusion, std::span<const std::vector<int>> launches) {
  PlanWriter writer(graph, assignment, roots);
  for (const std::vector<int>& launch : launches) writer.add(fusion, launch);
  return std::move(writer).finish(fusion.refusals);
}

}  // namespace fusile
