#include "frontend/torch/cuda_graphs/obstacles.h"

#include "support/text.h"

namespace fusile::torch {

std::optional<Device> device_to_capture(const Program& program) {
  const nb::object type = pytorch_helper("capture", "DEVICE_TYPE");
  for (const Device device : program.devices()) {
    if (type.equal(to_python(device).attr("type"))) return device;
  }
  return {};
}

std::optional<std::string> obstacle_to_capture(const CompiledProgram& program, const Signature& signature,
                                               Device device) {
  const Graph& graph = *program.graph;
  const std::vector<int> uses = count_uses(graph);
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (uses[value] == 0) continue;
    if (const auto* input = node.as<op::Input>(); input && signature.tensor_devices[input->position] != device)
      return text("input ", input->position, " is no strided tensor on ", device);
    if (const auto* call = node.as<op::Call>(); call && !call->only_queues_work)
      return call->name + " may wait for the GPU, or do work on the host";
    const bool is_first_result = node.is<op::Result>() && node.as<op::Result>()->position == 0;
    if (is_first_result && node.dtype != DType::Opaque && node.device != device)
      return text(graph[node.operands[0]].as<op::Call>()->name, " gives a result that is not on ", device);
  }
  const auto is_elsewhere = [&](const auto& step) { return step.image != nullptr && step.device != device; };
  if (std::ranges::any_of(program.report, is_elsewhere)) return text("kernels run on other devices than ", device);
  return {};
}

std::set<size_t> pinned_inputs(const Graph& graph) {
  std::set<size_t> pinned;
  const auto pin = [&](ValueId value) {
    if (const auto* input = graph[base_of(graph, value)].as<op::Input>()) pinned.insert(input->position);
  };
  for (const GraphSignature::Mutation& mutation : graph.signature.mutations) pin(mutation.input);
  for (const Node& node : graph.nodes) {
    if (node.is<op::Reinterpret>()) pin(node.operands[0]);
  }
  return pinned;
}

}  // namespace fusile::torch
