#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "support/error.h"
#include "torch/importer.h"

namespace fusile::torch {
namespace {

/// Any other std::exception becomes a RuntimeError.
void translate_exception(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const IndexError& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  }
}

void make_callee(Callee* callee, std::string name, nb::object function, bool is_aten, bool has_effects,
                 Callee::Layout operand_layout, const std::vector<std::pair<std::string, nb::object>>& parameters) {
  new (callee) Callee{std::move(name), std::move(function), is_aten, has_effects, operand_layout, {}};
  for (const auto& [parameter, default_value] : parameters) callee->parameters.push_back({parameter, default_value});
}

nb::list kernels_of(const Function& function) {
  nb::list kernels;
  for (const auto& [variant, ops] : function.program().report().launches) {
    kernels.append(nb::make_tuple(variant->schedule.kind, ops, variant->kernel->source()));
  }
  return kernels;
}

void define(nb::module_& module) {
  // Compiled functions live in PyTorch's caches until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_exception);

  nb::class_<TracedTensor>(module, "TracedTensor")
      .def(nb::init<nb::object, nb::object, nb::tuple, nb::tuple, nb::object, int64_t>());
  nb::class_<TracedInteger>(module, "TracedInteger").def(nb::init<nb::object>());
  nb::enum_<Callee::Layout>(module, "Layout")
      .value("ANY", Callee::Layout::Any)
      .value("EXACT", Callee::Layout::Exact)
      .value("CONTIGUOUS", Callee::Layout::Contiguous);
  nb::class_<Callee>(module, "Callee").def("__init__", make_callee);
  const nb::class_<Value> value(module, "Value");

  nb::class_<Importer>(module, "Importer")
      .def(nb::init<nb::object, const nb::list&>())
      .def_prop_ro("inputs", &Importer::inputs)
      .def("constant", &Importer::constant)
      .def("call", &Importer::call)
      .def("compile", &Importer::compile, nb::arg(), nb::arg().none());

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
