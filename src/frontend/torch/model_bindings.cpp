// A model's file from Python. Running one takes and gives DLPack arrays, and needs no PyTorch.

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "frontend/torch/exporting.h"
#include "model/session.h"
#include "runtime/cpu/instruction_sets.h"
#include "support/error.h"

namespace fusile::torch {
namespace {

nb::dlpack::dtype to_dlpack(DType dtype) {
  using enum nb::dlpack::dtype_code;
  constexpr std::array kCodes{Bool, UInt, Int, Int, Int, Int, Float, Bfloat, Float, Float, Float8_E4M3FN, Float8_E5M2};
  return {static_cast<uint8_t>(kCodes.at(static_cast<size_t>(dtype))), static_cast<uint8_t>(8 * byte_size(dtype)), 1};
}

Array array_of(nb::handle object, const model::Input& wanted) {
  const std::string subject = text("the input '", wanted.name, "' ");
  if (wanted.value && PyIndex_Check(object.ptr()) != 0) {
    const auto number = std::make_shared<int64_t>(PyNumber_AsSsize_t(object.ptr(), nullptr));
    if (PyErr_Occurred() != nullptr) nb::raise_python_error();
    return {DType::Int64, {}, number.get(), {}, number};
  }
  const auto given = std::make_shared<nb::ndarray<nb::ro>>();
  if (!nb::try_cast(object, *given, false))
    throw nb::type_error(
        text(subject, "must be an array that supports DLPack, not ", nb::inst_name(object).c_str()).c_str());
  require(given->device_type() == nb::device::cpu::value, subject, "is not on the CPU");
  if (nb::ndarray<> writable; wanted.is_written)
    require(nb::try_cast(object, writable, false), subject, "is written to, but is read-only");
  size_t dtype = 0;
  while (static_cast<DType>(dtype) != DType::Opaque && to_dlpack(static_cast<DType>(dtype)) != given->dtype()) ++dtype;
  require(static_cast<DType>(dtype) != DType::Opaque, subject, "has a dtype that no model takes, but must have ",
          wanted.dtype);
  return {static_cast<DType>(dtype),
          {given->shape_ptr(), given->shape_ptr() + given->ndim()},
          const_cast<void*>(given->data()),
          {given->stride_ptr(), given->stride_ptr() + given->ndim()},
          given};
}

nb::object to_python(Array array) {
  const std::vector<size_t> sizes(array.sizes.begin(), array.sizes.end());
  const nb::capsule owner(new std::shared_ptr<void>(std::move(array.owner)),
                          [](void* own) noexcept { delete static_cast<std::shared_ptr<void>*>(own); });
  return nb::ndarray<nb::array_api>(array.data, sizes.size(), sizes.data(), owner, nullptr, to_dlpack(array.dtype),
                                    nb::device::cpu::value)
      .cast();
}

nb::list run(model::Session& session, const std::string& name, const nb::list& objects, int threads) {
  const model::Entry& entry = session.package()->program(name).entry;
  std::vector<Array> inputs;
  for (const nb::handle object : objects) inputs.push_back(array_of(object, entry.inputs.at(inputs.size())));
  std::vector<Array> outputs;
  {
    const nb::gil_scoped_release without_gil;
    outputs = session.run(name, inputs, {.threads = threads});
  }
  nb::list results;
  for (Array& output : outputs) results.append(to_python(std::move(output)));
  return results;
}

void open_session(model::Session* session, const std::filesystem::path& file, const std::string& target) {
  const nb::gil_scoped_release without_gil;
  new (session) model::Session(std::make_shared<const model::Package>(file, target, compile_exported));
}

/// The best first.
std::vector<std::pair<std::string_view, bool>> instruction_sets() {
  std::vector<std::pair<std::string_view, bool>> sets;
  for (const cpu::InstructionSet& set : cpu::kInstructionSets) sets.emplace_back(set.name, runs_here(set));
  return sets;
}

}  // namespace

void define_models(nb::module_& module) {
  using model::Session;
  module.attr("MODEL_VERSION") = model::kModelVersion;
  module.def("instruction_sets", instruction_sets);

  nb::class_<Exported>(module, "Exported")
      .def_prop_ro("obstacles", &Exported::obstacles)
      .def_prop_ro("constants", &Exported::constants)
      .def_prop_ro("inputs_read", &Exported::inputs_read)
      .def_prop_ro("inputs_hoisted", &Exported::inputs_hoisted)
      .def("hoist", &Exported::hoist)
      .def("text", &Exported::text)
      .def("kernels_for", &Exported::kernels_for);

  nb::class_<Session>(module, "Session")
      .def("__init__", open_session)
      .def("run", run)
      .def("fresh", [](const Session& session) { return std::make_unique<Session>(session.package()); })
      .def("reset", &Session::reset, nb::call_guard<nb::gil_scoped_release>())
      .def("seed", &Session::seed)
      .def_prop_ro("manifest", [](const Session& session) { return session.package()->manifest_text(); })
      .def_prop_ro("target", [](const Session& session) { return session.package()->target(); });
}

}  // namespace fusile::torch
