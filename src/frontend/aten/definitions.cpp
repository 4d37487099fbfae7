#include "frontend/aten/definitions.h"

namespace fusile::aten {

Value product(Value left, Value right) {
  decline_unless(left.rank() >= 2 && right.rank() == left.rank() && left.sizes().back() == right.size(left.rank() - 2));
  Shape sizes = left.sizes();
  sizes.back() = right.sizes().back();
  return left.with(left.graph().add({op::Dot{}, left.dtype(), left.device(), sizes, {left.id(), right.id()}}));
}

std::optional<Definition> definition_of(Operator call) try {
  static const Formulas kFormulas = [] {
    Formulas all = quantised_formulas();
    all.merge(attention_formulas());
    return all;
  }();
  if (!kFormulas.contains(call.name) || call.results.empty()) return {};
  GraphBuilder graph;
  int inputs = 0;
  for (Argument& argument : call.arguments) {
    auto* tensor = std::get_if<Tensor>(&argument.value);
    if (tensor == nullptr) continue;
    const auto& [dtype, device, sizes, layout, is_complex] = tensor->meta;
    tensor->value = graph.input(inputs++, dtype, device, sizes, layout.strides);
  }
  auto [first, is_faster, attends, results] = kFormulas.at(call.name)(Call(graph, call));
  results.emplace(0, first);
  std::vector<GraphSignature::Output>& outputs = graph.signature().outputs;
  for (const auto& [position, value] : results) {
    const TensorMeta& traced = call.results.at(outputs.size());
    outputs.push_back({value.to(traced.dtype).id(), position, traced.layout});
  }
  return Definition{std::make_shared<const Graph>(std::move(graph).finish()), is_faster, attends};
} catch (const Declined&) {
  return {};
}

}  // namespace fusile::aten
