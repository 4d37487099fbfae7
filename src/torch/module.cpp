#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "support/error.h"
#include "torch/importer.h"

namespace fusile::torch {
namespace {

void make_callee(Callee* callee, std::string name, nb::object function, bool is_aten, bool has_effects,
                 Callee::Layout operand_layout, const std::vector<std::pair<std::string, nb::object>>& parameters,
                 bool may_alias, int overwritten_count) {
  new (callee) Callee{std::move(name), std::move(function), is_aten, has_effects, operand_layout, {},
                      may_alias,       overwritten_count};
  for (const auto& [parameter, default_value] : parameters) callee->parameters.push_back({parameter, default_value});
}

/// None unless kernels can hold the value.
nb::object traced_offset(const Value& value) {
  const auto* tensor = std::get_if<Value::Tensor>(&value.value);
  return tensor == nullptr ? nb::none() : nb::cast(Value{tensor->meta.layout.offset});
}

nb::list kernels_of(const Function& function) {
  nb::list kernels;
  for (const auto& [variant, ops] : function.program().report().launches) {
    kernels.append(nb::make_tuple(variant->schedule.kind, ops, variant->kernel->source(), variant->schedule.remark));
  }
  return kernels;
}

void define(nb::module_& module) {
  // Compiled functions live in PyTorch's caches until the process ends.
  nb::set_leak_warnings(false);
  // Eager raises the one for some operators and the other for the rest, and a kernel may hold both kinds. Any other
  // Error becomes a RuntimeError.
  const nb::exception<IndexError> index_error(
      module, "IndexOutOfRange", nb::make_tuple(nb::handle(PyExc_IndexError), nb::handle(PyExc_RuntimeError)));

  nb::class_<TracedTensor>(module, "TracedTensor")
      .def(nb::init<nb::object, nb::object, nb::tuple, nb::tuple, nb::object, int64_t>());
  nb::class_<TracedInteger>(module, "TracedInteger").def(nb::init<nb::object>());
  nb::class_<TracedFloat>(module, "TracedFloat").def(nb::init<>());
  nb::enum_<Callee::Layout>(module, "Layout")
      .value("ANY", Callee::Layout::Any)
      .value("EXACT", Callee::Layout::Exact)
      .value("CONTIGUOUS", Callee::Layout::Contiguous);
  nb::class_<Callee>(module, "Callee").def("__init__", make_callee);
  nb::class_<Value>(module, "Value").def_prop_ro("traced_offset", traced_offset);

  nb::class_<Importer>(module, "Importer")
      .def(nb::init<nb::object, const nb::list&, std::string_view>())
      .def_prop_ro("inputs", &Importer::inputs)
      .def("constant", &Importer::constant)
      .def("call", &Importer::call)
      .def("laid_out_as", &Importer::laid_out_as)
      .def("compile", &Importer::compile, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none());

  module.def("lowered_operators", aten::lowered_operators);

  nb::class_<Function>(module, "Function")
      .def("__call__", &Function::call)
      .def_prop_ro("kernels", kernels_of)
      .def_prop_ro("library_calls", [](const Function& function) { return function.program().report().library_calls; })
      // Tells AOTAutograd to pass the arguments as one list.
      .def_prop_ro("_boxed_call", [](const Function& /*function*/) { return true; });
}

}  // namespace
}  // namespace fusile::torch

NB_MODULE(_fusile, module) { fusile::torch::define(module); }  // NOLINT(performance-unnecessary-value-param)
