// The part of the Importer that moves complex tensors between PyTorch's form and pairs of reals.
#include <algorithm>

#include "frontend/aten/complex.h"
#include "frontend/aten/value.h"
#include "frontend/torch/import/importer.h"

namespace fusile::torch {
namespace {

/// That of the parts, if the object is a complex dtype that kernels can compute in.
std::optional<DType> part_dtype(nb::handle object) {
  const nb::module_ torch = nb::module_::import_("torch");
  if (object.is(torch.attr("complex64"))) return DType::Float32;
  return object.is(torch.attr("complex128")) ? std::optional(DType::Float64) : std::nullopt;
}

/// Of `view_as_real`.
Shape strides_of_pairs(Shape strides) {
  for (Expr& stride : strides) stride *= 2;
  strides.emplace_back(1);
  return strides;
}

}  // namespace

std::optional<aten::TensorMeta> Importer::complex_meta_of(nb::handle traced) {
  const auto* tensor = as<TracedTensor>(traced);
  const std::optional<DType> dtype = tensor != nullptr ? part_dtype(tensor->dtype) : std::nullopt;
  if (!dtype || !device_from_python(tensor->device)) return {};
  std::optional<aten::TensorMeta> meta = meta_of(*tensor, *dtype);
  if (meta) meta->is_complex = true;
  return meta;
}

Value::Object Importer::add_object(ValueId node, nb::handle traced) {
  if (std::optional<aten::TensorMeta> meta = complex_meta_of(traced)) complex_[node] = {std::move(*meta)};
  return opaque_object(node, traced);
}

/// A call that only changes how memory is seen, and so is no fallback.
ValueId Importer::convert_view(const char* function, ValueId operand, Shape strides, Kind operand_kind) {
  auto python = std::make_shared<PythonCall>();
  python->name = function;
  python->function = pytorch_helper("tensors", function);
  python->arguments = {ArgumentTree::Container{ArgumentTree::Container::Type::Tuple, {{ArgumentTree::Operand{0}}}}};
  python->keywords = {nb::object(nb::dict())};
  python->operand_kinds = {operand_kind};
  python->result_kinds = {operand_kind == Kind::Tensor ? Kind::Object : Kind::Tensor};
  op::Call call{python->name, callees_.emplace_back(python), {std::move(strides)}, true};
  call.only_queues_work = true;
  return graph_.call(std::move(call), {operand});
}

std::optional<aten::Argument> Importer::complex_argument(nb::handle object) {
  if (PyComplex_Check(object.ptr()))
    return aten::Argument{std::complex(PyComplex_RealAsDouble(object.ptr()), PyComplex_ImagAsDouble(object.ptr()))};
  if (const std::optional<DType> dtype = part_dtype(object)) return aten::Argument{*dtype};
  const Value* value = as_value(object);
  const auto* opaque = value != nullptr ? std::get_if<Value::Object>(&value->value) : nullptr;
  if (opaque == nullptr || !complex_.contains(opaque->value)) return {};

  auto& [meta, parts] = complex_.at(opaque->value);
  if (!parts) {
    Shape sizes = meta.sizes;
    sizes.emplace_back(2);
    const ValueId call = convert_view("view_as_real", opaque->value, {}, Kind::Object);
    const aten::Value pairs(
        graph_, graph_.result(call, meta.dtype, meta.device, sizes, {0, strides_of_pairs(meta.layout.strides), true}));
    const int last = pairs.rank() - 1;
    parts = {pairs.slice(last, 0, 1).squeeze({last}).id(), pairs.slice(last, 1, 1).squeeze({last}).id()};
  }
  return aten::Argument{aten::ComplexTensor{*parts, meta}};
}

std::optional<nb::list> Importer::lower_complex(const Callee& callee, const nb::tuple& arguments,
                                                const nb::dict& keywords, const nb::list& results,
                                                const std::function<nb::list()>& call_library) {
  aten::Operator op{callee.name.substr(callee.name.find('.') + 1), {}, {}, settings_};
  if (!callee.is_aten || !aten::has_complex_lowering(op.name) || results.size() == 0) return {};
  const bool is_view = callee.may_alias;
  for (const nb::handle traced : results) {
    std::optional<aten::TensorMeta> meta = complex_meta_of(traced);
    if (meta && !is_view && (meta->layout.offset != 0 || !is_dense(meta->sizes, meta->layout.strides))) return {};
    if (!meta) meta = meta_of(traced);
    if (!meta) return {};
    op.results.push_back(std::move(*meta));
  }
  graph_.begin_operator(callee.name, origin_);
  auto bound = bind_arguments(callee, arguments, keywords, [&](nb::handle object) { return complex_argument(object); });
  if (!bound || !bring_numbers(*bound, op.results[0])) return {};
  op.arguments = std::move(*bound);
  const auto is_complex = [](const aten::Argument& each) {
    return std::holds_alternative<aten::ComplexTensor>(each.value);
  };
  if (!op.results[0].is_complex && std::ranges::none_of(op.arguments, is_complex)) return {};
  const std::optional<std::vector<ValueId>> lowered = aten::lower_complex(graph_, op);
  if (!lowered) return {};

  const aten::TensorMeta& meta = op.results[0];
  if (!meta.is_complex) {
    graph_.prefer_strides(lowered->at(0), meta.layout.strides);
    return nb::list(nb::make_tuple(wrap({make_tensor(lowered->at(0), meta, results[0], {})})));
  }
  // A view must share its base's memory, so PyTorch makes it. Anything else is interleaved by a kernel.
  nb::list values = is_view ? call_library() : nb::list();
  if (!is_view) {
    // Two results may be equal, but must not share their memory.
    const Node pairs = graph_[aten::interleave(graph_, lowered->at(0), lowered->at(1))];
    const ValueId call =
        convert_view("view_as_complex", graph_.add(pairs), strides_of_pairs(meta.layout.strides), Kind::Tensor);
    values.append(wrap({add_object(graph_.result(call, DType::Opaque, {}, {}, {0, {}, true}), results[0])}));
  }
  for (size_t k = 0; k < values.size(); ++k) {
    complex_.at(node_of(*as_value(values[k]))).parts = {lowered->at(2 * k), lowered->at(2 * k + 1)};
    for (const size_t part : {2 * k, 2 * k + 1}) {
      if (!is_view) graph_.prefer_strides(lowered->at(part), meta.layout.strides);
    }
  }
  return values;
}

}  // namespace fusile::torch
