#include "fuse/plan/describe.h"

#include "support/text.h"

namespace fusile {
namespace {

std::string describe(const Place& place) {
  return text('m', place.storage, " as ", place.dtype, '[', join(place.sizes), "] by [", join(place.layout.strides),
              "] at ", place.layout.offset);
}

std::string listed(std::string_view label, std::span<const Place> places) {
  std::string result;
  for (const Place& place : places) result += text(label, ' ', describe(place), '\n');
  return result;
}

}  // namespace

std::string describe(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots) {
  constexpr std::array kMaterializations{"optional", "staged", "required", "given"};
  std::string result;
  for (ValueId value = 0; value < graph.size(); ++value) {
    result += text('%', value, " = ", describe(graph[value]));
    for (const ValueId operand : graph[value].operands) result += text(" %", operand);
    if (assignment.places[value].storage >= 0) {
      result += text("  # ", kMaterializations[static_cast<int>(assignment.materialization[value])], " in ",
                     describe(assignment.places[value]));
    }
    result += !roots.empty() && roots[value] ? ", a root\n" : "\n";
  }
  return result;
}

std::string to_text(const Fusion& fusion) {
  std::string result;
  for (size_t i = 0; i < fusion.steps.size(); ++i) {
    const FusedStep& step = fusion.steps[i];
    result += text("step ", i, " after [", join(step.predecessors), "]: ", step.source ? "the roots %" : "the call %",
                   join(step.values, " %"), '\n');
    result += step.source ? text(step.source->group, '\n') : "\n";
  }
  for (const RefusedFusion& refusal : fusion.refusals) result += text("refused: ", refusal.text, '\n');
  return result;
}

std::string to_text(const LaunchOrder& order) {
  std::string result;
  for (const std::vector<int>& launch : order.launches) result += text("launch the steps [", join(launch), "]\n");
  return result;
}

std::string to_text(const Plan& plan) {
  std::string result;
  for (const Plan::Step& step : plan.steps) {
    if (const auto* kernel = std::get_if<Plan::KernelStep>(&step)) {
      result += text("kernel for ", join(kernel->ops), '\n', listed("buffer", kernel->buffers),
                     plan.kernels[kernel->kernel], '\n');
      continue;
    }
    const auto& call = std::get<Plan::CallStep>(step);
    result += text("call ", call.call.name, '\n', listed("operand", call.operands));
    for (const Plan::CallStep::Result& each : call.results) result += listed("result", {&each.place, 1});
    result += '\n';
  }
  return result + listed("output", plan.outputs);
}

}  // namespace fusile
