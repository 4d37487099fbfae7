#include "frontend/torch/python.h"

#include <nanobind/stl/string_view.h>

#include <chrono>

#include "frontend/torch/host/host.h"
#include "support/error.h"

namespace fusile::torch {
namespace {

/// Looked up once, and never released: the interpreter is gone when static objects are destroyed.
struct Names {
  nb::handle dtype_class, device_class, capsules_of, tensors_of, materialise, is_profiling, tensor_class, is_negated;
  std::array<nb::handle, kDTypeNames.size()> dtypes;
};

const Names& names() {
  // Guarded by the GIL alone. The lock of a static's initialiser would deadlock with it.
  static const Names* found = nullptr;
  if (found != nullptr) return *found;
  const auto in_torch = [](const char* name) { return nb::getattr(nb::module_::import_("torch"), name).release(); };
  Names names{in_torch("dtype"),
              in_torch("device"),
              pytorch_helper("tensors", "capsules_of").release(),
              pytorch_helper("tensors", "tensors_of").release(),
              pytorch_helper("tensors", "materialise").release(),
              pytorch_helper("tensors", "is_profiling").release(),
              in_torch("Tensor"),
              in_torch("is_neg")};
  for (size_t i = 0; i < kDTypeNames.size(); ++i) names.dtypes[i] = in_torch(kDTypeNames[i]);
  return *(found = new Names(names));
}

std::vector<Handle> own_tensors(const nb::list& tensors) {
  std::vector<Handle> handles;
  handles.reserve(tensors.size());
  for (const nb::handle capsule : nb::steal<nb::list>(names().capsules_of(tensors).release())) {
    handles.push_back(own_tensor(PyCapsule_GetPointer(capsule.ptr(), nullptr)));
  }
  return handles;
}

/// Autograd stands for zeros with tensors that have no memory, and nothing guards against them.
Handle with_memory(Handle tensor, nb::handle object) {
  if (query<void*>(abi().const_data, tensor.get()) != nullptr) return tensor;
  nb::list materialised;
  materialised.append(names().materialise(object));
  return std::move(own_tensors(materialised).front());
}

}  // namespace

nb::object pytorch_helper(const char* module, const char* name) {
  return nb::module_::import_(text("fusile._pytorch.", module).c_str()).attr(name);
}

bool profiler_is_running() { return nb::cast<bool>(names().is_profiling()); }

// Taking the GIL may mean a wait, so it does so rarely.
Interruption python_signals() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kInterval(20);
  return [kInterval, last = Clock::now()]() mutable {
    if (Clock::now() - last < kInterval) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) nb::raise_python_error();
    last = Clock::now();
  };
}

nb::object to_python(DType dtype) { return nb::borrow(names().dtypes.at(static_cast<size_t>(dtype))); }

nb::object to_python(Device device) {
  return device.kind == Device::Kind::Cpu ? names().device_class("cpu") : names().device_class("cuda", device.index);
}

std::optional<DType> dtype_from_python(nb::handle object) {
  if (!object.type().is(names().dtype_class)) return std::nullopt;
  size_t position = 0;
  while (position < names().dtypes.size() && !object.is(names().dtypes[position])) ++position;
  return static_cast<DType>(position);
}

std::optional<Device> device_from_python(nb::handle object) {
  if (!object.type().is(names().device_class)) return std::nullopt;
  const nb::object type = object.attr("type");
  if (nb::cast<std::string_view>(type) == "cpu") return Device{};
  if (nb::cast<std::string_view>(type) != "cuda") return std::nullopt;
  nb::object index = object.attr("index");
  if (index.is_none()) index = nb::module_::import_("torch.cuda").attr("current_device")();
  return Device{Device::Kind::Cuda, nb::cast<int>(index)};
}

nb::object without_negation(nb::object tensor) {
  const bool is_negated = nb::isinstance(tensor, names().tensor_class) && nb::cast<bool>(names().is_negated(tensor));
  return is_negated ? names().materialise(tensor) : std::move(tensor);
}

Handle tensor_from_python(const nb::object& tensor) {
  return std::move(from_python({&tensor, 1}, std::array{Kind::Tensor})[0]);
}

Handle own_object(nb::object object) {
  return {object.release().ptr(), [](void* raw) {
            const nb::gil_scoped_acquire gil;
            Py_DECREF(static_cast<PyObject*>(raw));
          }};
}

std::vector<Handle> from_python(std::span<const nb::object> objects, std::span<const Kind> kinds) {
  nb::list tensors;
  for (size_t i = 0; i < kinds.size(); ++i) {
    if (kinds[i] == Kind::Tensor && !objects[i].is_none()) tensors.append(objects[i]);
  }
  std::vector<Handle> owned = own_tensors(tensors);
  auto next = owned.begin();

  std::vector<Handle> values(kinds.size());
  for (size_t i = 0; i < kinds.size(); ++i) {
    if (kinds[i] == Kind::Object) {
      values[i] = own_object(objects[i]);
    } else if (kinds[i] == Kind::Tensor) {
      values[i] = objects[i].is_none() ? own_tensor(query<RawTensor>(abi().undefined_tensor))
                                       : with_memory(std::move(*next++), objects[i]);
    }
  }
  return values;
}

std::vector<nb::object> to_python(std::span<const Handle> values, std::span<const Kind> kinds) {
  nb::list capsules;
  for (size_t i = 0; i < kinds.size(); ++i) {
    if (kinds[i] != Kind::Tensor) continue;
    // `tensors_of` takes this reference over.
    capsules.append(nb::steal(PyCapsule_New(query<RawTensor>(abi().share, values[i].get()), nullptr, nullptr)));
  }
  const auto tensors = nb::steal<nb::list>(names().tensors_of(capsules).release());

  std::vector<nb::object> objects;
  objects.reserve(kinds.size());
  size_t next = 0;
  for (size_t i = 0; i < kinds.size(); ++i) {
    objects.push_back(kinds[i] == Kind::Tensor ? nb::object(tensors[next++])
                                               : nb::borrow(static_cast<PyObject*>(values[i].get())));
  }
  return objects;
}

}  // namespace fusile::torch
