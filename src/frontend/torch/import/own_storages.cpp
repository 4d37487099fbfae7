#include "frontend/torch/import/own_storages.h"

namespace fusile::torch {

ValueId OwnStorages::place(GraphBuilder& graph, const Value::Tensor& tensor) {
  if (tensor.views_input) return tensor.value;
  const auto [entry, is_new] = copies_.try_emplace(tensor.storage, tensor.base);
  ValueId& copy = entry->second;
  if (is_new) {
    // Two copies of one value would be one node, so a second storage copies the first.
    do {
      copy = graph.apply(ScalarOp::Copy, {copy});
    } while (!is_empty(graph[copy].sizes) && !taken_.insert(copy).second);
    graph.prefer_strides(copy, tensor.base_layout.strides);
  }
  const Strided layout{tensor.meta.layout.strides, tensor.meta.layout.offset - tensor.base_layout.offset};
  return graph.reinterpret(copy, tensor.meta.dtype, tensor.meta.sizes, {tensor.base_layout.strides, layout});
}

bool needs_storage_offset(const aten::Operator& op, const Value::Tensor& self) {
  return op.name == "as_strided.default" && self.views_input && self.base_layout.offset.constant() &&
         !std::holds_alternative<std::monostate>(op.arguments.at(3).value);
}

Expr real_offset(const Value::Tensor& tensor) { return tensor.meta.layout.offset + tensor.untraced_offset; }

bool subtract_untraced_offset(aten::Operator& op, const Value::Tensor& self) {
  auto* offset = op.name.starts_with("as_strided") ? std::get_if<Expr>(&op.arguments.back().value) : nullptr;
  if (offset == nullptr || self.untraced_offset == 0) return false;
  *offset = *offset - self.untraced_offset;
  return true;
}

bool needs_aligned_storage(const aten::Operator& op, const Value::Tensor& self) {
  return op.name == "view.dtype" && byte_size(op.results.at(0).dtype) > byte_size(self.meta.dtype);
}

}  // namespace fusile::torch
