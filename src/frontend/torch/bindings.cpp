#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cli/cli.h"
#include "compile.h"
#include "frontend/aten/eager_strides.h"
#include "frontend/torch/import/importer.h"
#include "support/cache.h"
#include "support/error.h"
#include "support/floating_point.h"

namespace fusile::torch {
namespace {

void make_callee(Callee* callee, std::string name, nb::object function, bool is_aten, bool has_effects,
                 Callee::Layout operand_layout, const std::vector<std::pair<std::string, nb::object>>& parameters,
                 bool may_alias, bool keeps_operands, int overwritten_count, bool only_queues_work) {
  new (callee) Callee{std::move(name), std::move(function), is_aten,           has_effects,     operand_layout, {},
                      may_alias,       keeps_operands,      overwritten_count, only_queues_work};
  for (const auto& [parameter, default_value] : parameters) callee->parameters.push_back({parameter, default_value});
}

nb::list steps_of(const Function& function) {
  nb::list steps;
  for (const CompiledProgram::Step& step : function.program().report) {
    nb::dict fields;
    fields["ops"] = step.ops;
    fields["origins"] = step.origins;
    fields["follows"] = std::vector(step.follows.begin(), step.follows.end());
    fields["device"] = to_text(step.device);
    fields["bytes"] = static_cast<int64_t>(step.bytes);
    fields["reason"] = step.reason;
    if (step.image != nullptr) {
      fields["schedule"] = step.image->schedule.kind;
      fields["knobs"] = step.image->schedule.knobs;
      fields["remark"] = step.image->schedule.remark;
      fields["source"] = step.image->source;
    }
    steps.append(fields);
  }
  return steps;
}

nb::list refusals_of(const Function& function) {
  nb::list refusals;
  for (const auto& [text, origins] : function.program().refusals) refusals.append(nb::make_tuple(text, origins));
  return refusals;
}

/// Why no code can be generated for the GPU, if none can.
std::optional<std::string> obstacle_on_gpu(int index) try {
  native_target({Device::Kind::Cuda, index});
  return {};
} catch (const Error& error) {
  return error.what();
}

std::optional<nb::bytes> find_cached(const std::string& key) {
  const std::optional<std::string> found = Cache::from_environment().find(key);
  return found ? std::optional(nb::bytes(found->data(), found->size())) : std::nullopt;
}

void store_cached(const std::string& key, const nb::bytes& value) {
  Cache::from_environment().store(key, {value.c_str(), value.size()});
}

void define(nb::module_& module) {
  // Compiled functions live in PyTorch's caches until the process ends.
  nb::set_leak_warnings(false);
  module.attr("__version__") = FUSILE_VERSION;
  // Eager raises the one for some operators and the other for the rest, and a kernel may hold both kinds. Any other
  // Error becomes a RuntimeError.
  const nb::exception<IndexError> index_error(
      module, "IndexOutOfRange", nb::make_tuple(nb::handle(PyExc_IndexError), nb::handle(PyExc_RuntimeError)));
  const nb::exception<OverlapError> overlap_error(module, "OverlapError", PyExc_RuntimeError);
  const nb::exception<InternalError> internal_error(module, "InternalError", PyExc_RuntimeError);

  nb::class_<TracedTensor>(module, "TracedTensor")
      .def(nb::init<nb::object, nb::object, nb::tuple, nb::tuple, nb::object, int64_t>());
  nb::class_<TracedInteger>(module, "TracedInteger").def(nb::init<nb::object>());
  nb::class_<TracedFloat>(module, "TracedFloat").def(nb::init<>());
  nb::enum_<Callee::Layout>(module, "Layout")
      .value("ANY", Callee::Layout::Any)
      .value("EXACT", Callee::Layout::Exact)
      .value("CONTIGUOUS", Callee::Layout::Contiguous);
  nb::enum_<Matmul>(module, "Matmul")
      .value("AUTO", Matmul::Auto)
      .value("GENERATED", Matmul::Generated)
      .value("ATEN", Matmul::Library);
  nb::enum_<aten::Recomputation>(module, "Recomputation")
      .value("CHEAP", aten::Recomputation::Cheap)
      .value("COSTLY", aten::Recomputation::Costly)
      .value("UNFUSED", aten::Recomputation::Unfused);
  nb::class_<Callee>(module, "Callee")
      .def("__init__", make_callee, nb::arg("name"), nb::arg("function"), nb::kw_only(), nb::arg("is_aten") = false,
           nb::arg("has_effects") = true, nb::arg("operand_layout") = Callee::Layout::Exact,
           nb::arg("parameters") = nb::tuple(), nb::arg("may_alias") = true, nb::arg("keeps_operands") = true,
           nb::arg("overwritten_count") = 0, nb::arg("only_queues_work") = false);
  nb::class_<Value>(module, "Value").def_prop_ro("is_held_by_kernels", [](const Value& value) {
    return tensor_in(&value) != nullptr;
  });

  nb::class_<Importer>(module, "Importer")
      .def(nb::init<nb::object, const nb::list&, bool>())
      .def_prop_ro("inputs", &Importer::inputs)
      .def("constant", &Importer::constant)
      .def("integer", &Importer::import_integer)
      .def("call", &Importer::call, nb::call_guard<DefaultFloatingPoint>())
      .def("add_alias", &Importer::add_alias)
      .def("guard_against_overlap", &Importer::guard_against_overlap)
      .def("move_to", &Importer::move_to)
      .def("probe", &Importer::probe)
      .def("graph_text", &Importer::graph_text)
      .def("laid_out_as", &Importer::laid_out_as)
      .def("donate", &Importer::donate)
      .def("return_views_of_written_inputs", &Importer::return_views_of_written_inputs)
      .def("freeze", &Importer::freeze)
      .def("require", &Importer::require)
      .def("ignore_devices", &Importer::ignore_devices)
      .def("freeze_for", &Importer::freeze_for)
      .def("compile", &Importer::compile, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg());

  define_models(module);
  module.def("main", cli::main, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "with_default_floating_point", [](nb::handle work) { return work(); }, nb::call_guard<DefaultFloatingPoint>());
  module.def("strides_of_loop", aten::strides_of_loop);
  module.def("strides_of_copy", aten::strides_of_copy);
  module.def("obstacle_on_gpu", obstacle_on_gpu, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "empty_cache", release_unused_memory, nb::call_guard<nb::gil_scoped_release>(),
      "Frees the CPU memory that is kept for temporaries, and the GPU code of compiled functions that are gone.");
  module.def("lowered_operators", aten::lowered_operators);
  module.def("is_worth_chunking", is_worth_chunking);
  module.def("find_cached", find_cached);
  module.def("store_cached", store_cached);
  module.def("is_cache_on", [] { return Cache::from_environment().most_bytes() > 0; });

  nb::class_<Function>(module, "Function")
      .def("__call__", &Function::call)
      .def("hoist", &Function::hoist)
      .def("replay_calls", &Function::replay_calls)
      .def_prop_ro("weights", &Function::weights)
      .def("call_observed", &Function::call_observed, nb::arg(), nb::arg().none())
      .def_prop_ro("steps", steps_of)
      .def_prop_ro("refusals", refusals_of)
      // Tells AOTAutograd to pass the arguments as one list.
      .def_prop_ro("_boxed_call", [](const Function& /*function*/) { return true; });
}

}  // namespace
}  // namespace fusile::torch

NB_MODULE(_fusile, module) { fusile::torch::define(module); }  // NOLINT(performance-unnecessary-value-param)
