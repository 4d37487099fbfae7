// A model's file from Python. Running one takes and gives DLPack arrays, and needs no PyTorch.

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "frontend/torch/exporting.h"
#include "frontend/torch/python.h"
#include "model/session.h"
#include "support/error.h"

namespace fusile::torch {
namespace {

nb::dlpack::dtype to_dlpack(DType dtype) {
  using enum nb::dlpack::dtype_code;
  constexpr std::array kCodes{Bool, UInt, Int, Int, Int, Int, Float, Bfloat, Float, Float, Float8_E4M3FN, Float8_E5M2};
  return {static_cast<uint8_t>(kCodes.at(static_cast<size_t>(dtype))), static_cast<uint8_t>(8 * byte_size(dtype)), 1};
}

/// DLPack's number for the default stream, since it reserves 0. It is also the driver's CU_STREAM_LEGACY.
constexpr intptr_t kDefaultStream = 1;

using DlpackDevice = std::pair<int, int>;

DlpackDevice to_dlpack(Device device) {
  return {device == kHost ? nb::device::cpu::value : nb::device::cuda::value, device.index};
}

void* as_stream(intptr_t number) { return reinterpret_cast<void*>(number); }  // NOLINT(performance-no-int-to-ptr)

/// An array on a GPU is asked to have the stream wait for its elements.
nb::object ready_on(intptr_t stream, nb::handle array) {
  const bool is_on_gpu = nb::hasattr(array, "__dlpack_device__") &&
                         nb::cast<int>(array.attr("__dlpack_device__")()[0]) == nb::device::cuda::value;
  return is_on_gpu ? array.attr("__dlpack__")(nb::arg("stream") = std::max(stream, kDefaultStream)) : nb::borrow(array);
}

Array array_of(nb::handle object, const model::Input& wanted, std::optional<intptr_t> stream) {
  const std::string subject = text("the input '", wanted.name, "' ");
  if (wanted.value && PyIndex_Check(object.ptr()) != 0) {
    const auto number = std::make_shared<int64_t>(PyNumber_AsSsize_t(object.ptr(), PyExc_OverflowError));
    if (PyErr_Occurred() != nullptr) nb::raise_python_error();
    return {DType::Int64, {}, number.get(), {}, number};
  }
  const auto given = std::make_shared<nb::ndarray<nb::ro>>();
  if (!nb::try_cast(stream ? ready_on(*stream, object) : nb::borrow(object), *given, false)) {
    // An array that cannot be exported, as with another byte order, says why itself.
    if (nb::hasattr(object, "__dlpack__")) object.attr("__dlpack__")();
    const char* kind = wanted.value ? "an integer" : "an array that supports DLPack";
    throw nb::type_error(text(subject, "must be ", kind, ", not ", nb::inst_name(object).c_str()).c_str());
  }
  const bool is_on_gpu = given->device_type() == nb::device::cuda::value;
  const bool is_on_cpu = given->device_type() == nb::device::cpu::value;
  require(is_on_cpu || is_on_gpu, subject, "is neither on the CPU nor on a CUDA device");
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
          given,
          is_on_gpu ? Device{Device::Kind::Cuda, given->device_id()} : kHost};
}

/// It knows nothing of streams.
nb::object plain_array(Array array) {
  const std::vector<size_t> sizes(array.sizes.begin(), array.sizes.end());
  const nb::capsule owner(new std::shared_ptr<void>(std::move(array.owner)),
                          [](void* own) noexcept { delete static_cast<std::shared_ptr<void>*>(own); });
  const auto [device, index] = to_dlpack(array.device);
  return nb::ndarray<nb::array_api>(array.data, sizes.size(), sizes.data(), owner, nullptr, to_dlpack(array.dtype),
                                    device, index)
      .cast();
}

/// A result on a GPU, which may not have been computed yet.
struct GpuArray {
  Array array;

  /// As the array API has `__dlpack__`. A stream of -1 asks for no waiting.
  nb::object dlpack(std::optional<intptr_t> stream, nb::handle max_version, std::optional<DlpackDevice> device,
                    std::optional<bool> copy) const {
    const bool goes_to_cpu = device == to_dlpack(kHost);
    if (device && !goes_to_cpu && device != to_dlpack(array.device))
      throw nb::buffer_error(text("a result on ", array.device, " can go to no other device than the CPU").c_str());
    if (copy.value_or(goes_to_cpu) != goes_to_cpu)
      throw nb::buffer_error("a result on a GPU is copied if it goes to the CPU, and only then");
    if (stream.value_or(0) < -1) throw nb::value_error("stream must be None, -1 or the handle of a CUDA stream");
    Array given = array;
    {
      const nb::gil_scoped_release without_gil;
      if (goes_to_cpu) {
        given = model::fetched(array);
      } else {
        model::hand_over(array, stream == -1 ? std::nullopt : std::optional(as_stream(stream.value_or(0))));
      }
    }
    return plain_array(std::move(given)).attr("__dlpack__")(nb::arg("max_version") = max_version);
  }
};

nb::list run(model::Session& session, const std::string& name, const nb::list& objects, int threads, intptr_t stream) {
  const model::Entry& entry = session.package()->program(name).entry;
  const bool is_on_gpu = session.package()->device() != kHost;
  std::vector<Array> inputs;
  for (const nb::handle object : objects)
    inputs.push_back(
        array_of(object, entry.inputs.at(inputs.size()), is_on_gpu ? std::optional(stream) : std::nullopt));
  std::vector<Array> outputs;
  {
    const nb::gil_scoped_release without_gil;
    outputs = session.run(name, inputs, {.threads = threads, .stream = as_stream(stream)});
  }
  nb::list results;
  for (Array& output : outputs)
    results.append(is_on_gpu ? nb::cast(GpuArray{std::move(output)}) : plain_array(std::move(output)));
  return results;
}

void open_session(model::Session* session, const std::filesystem::path& file, const std::string& target, int gpu,
                  bool cuda_graphs) {
  const nb::gil_scoped_release without_gil;
  new (session) model::Session(
      std::make_shared<const model::Package>(file, target, GpuOptions{gpu, cuda_graphs}, compile_exported));
}

}  // namespace

void define_models(nb::module_& module) {
  using model::Session;
  module.attr("MODEL_VERSION") = model::kModelVersion;
  module.def("export_targets", [](nb::handle device) { return export_targets(device_from_python(device).value()); });

  nb::class_<Exported>(module, "Exported")
      .def_prop_ro("obstacles", &Exported::obstacles)
      .def_prop_ro("constants", &Exported::constants)
      .def_prop_ro("inputs_read", &Exported::inputs_read)
      .def_prop_ro("inputs_hoisted", &Exported::inputs_hoisted)
      .def("hoist", &Exported::hoist)
      .def("text", &Exported::text)
      .def("kernels_for", &Exported::kernels_for);

  using namespace nb::literals;
  nb::class_<GpuArray>(module, "GpuArray")
      .def("__dlpack__", &GpuArray::dlpack, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](const GpuArray& result) { return to_dlpack(result.array.device); });

  nb::class_<Session>(module, "Session")
      .def("__init__", open_session)
      .def("run", run)
      .def(
          "fresh", [](const Session& session) { return std::make_unique<Session>(session.package()); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("reset", &Session::reset, nb::call_guard<nb::gil_scoped_release>())
      .def("seed", &Session::seed)
      .def_prop_ro("manifest", [](const Session& session) { return session.package()->manifest_text(); })
      .def_prop_ro("device", [](const Session& session) { return to_text(session.package()->device()); })
      .def_prop_ro("target", [](const Session& session) { return session.package()->target(); });
}

}  // namespace fusile::torch
