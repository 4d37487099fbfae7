#include "frontend/aten/quantised.h"

#include "frontend/aten/call.h"

namespace fusile::aten {
namespace {

Value product(Value left, Value right) {
  decline_unless(left.rank() == 2 && right.rank() == 2 && left.size(1) == right.size(0));
  const Shape sizes{left.size(0), right.size(1)};
  return left.with(left.graph().add({op::Dot{}, left.dtype(), left.device(), sizes, {left.id(), right.id()}}));
}

bool is_contiguous(const TensorMeta& meta) {
  return same_strides(meta.sizes, meta.layout.strides, contiguous_strides(meta.sizes));
}

/// The sums are scaled before they are rounded.
Value int8_weights(const Call& call) {
  const Value x = call.tensor(0);
  const Value weight = call.tensor(1);
  const Value scales = call.tensor(2);
  decline_unless(is_float(x.dtype()) && weight.dtype() == DType::Int8 && weight.rank() == 2);
  decline_unless(scales.dtype() == x.dtype() && scales.sizes() == Shape{weight.size(0)});
  // Eager's kernels refuse other layouts, or read past a depth that fills no vector.
  for (const int position : {0, 1, 2}) decline_unless(is_contiguous(call.traced(position).meta));
  decline_unless(exact_div(weight.size(1), 16).has_value());
  // By way of the activations' dtype, which is exact, both factors suit a tensor core.
  return product(x.widened(), weight.to(x.dtype()).widened().permute({1, 0})) * scales;
}

/// With more rows, the library's instructions for bytes win. A GPU's library refuses so few.
Value int8_product(const Call& call) {
  const Value x = call.tensor(0);
  decline_unless(call.on_cpu() && x.dtype() == DType::Int8 && call.tensor(1).dtype() == DType::Int8);
  decline_unless(x.rank() == 2 && x.size(0) == 1);
  return product(x.to(DType::Int32), call.tensor(1).to(DType::Int32));
}

/// A GPU's library reads float8 at the memory's rate already.
Value float8_product(const Call& call) {
  decline_unless(call.on_cpu() && is_float(call.dtype()) && call.dtype() != DType::Float64 && !call.has(5));
  for (const int side : {0, 1}) {
    const Value scale = call.tensor(2 + side);
    decline_unless(is_float8(call.tensor(side).dtype()) && scale.dtype() == DType::Float32 &&
                   element_count(scale.sizes()) == 1);
  }
  const Value sums = product(call.tensor(0).to(DType::Float32), call.tensor(1).to(DType::Float32));
  const Value scaled = sums * (call.tensor(2).reshape({}) * call.tensor(3).reshape({}));
  if (!call.has(4)) return scaled;
  decline_unless(call.tensor(4).sizes() == Shape{sums.size(1)} && call.tensor(4).dtype() == call.dtype());
  return scaled + call.tensor(4);
}

}  // namespace

std::shared_ptr<const Graph> definition_of(Operator call) try {
  static const std::map<std::string, Value (*)(const Call&)> kDefinitions{{"_weight_int8pack_mm.default", int8_weights},
                                                                          {"_int_mm.default", int8_product},
                                                                          {"_scaled_mm.default", float8_product}};
  if (!kDefinitions.contains(call.name) || call.results.size() != 1) return nullptr;
  GraphBuilder graph;
  int inputs = 0;
  for (Argument& argument : call.arguments) {
    auto* tensor = std::get_if<Tensor>(&argument.value);
    if (tensor == nullptr) continue;
    const auto& [dtype, device, sizes, layout] = tensor->meta;
    tensor->value = graph.input(inputs++, dtype, device, sizes, layout.strides);
  }
  const Value result = kDefinitions.at(call.name)(Call(graph, call)).to(call.results[0].dtype);
  graph.signature().outputs.push_back({result.id(), 0, call.results[0].layout});
  return std::make_shared<const Graph>(std::move(graph).finish());
} catch (const Declined&) {
  return nullptr;
}

}  // namespace fusile::aten
