#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <span>
#include <vector>

#include "runtime/host.h"
#include "support/parallel.h"

// Conversions between Python's objects and Fusile's values. The caller holds the GIL.
namespace fusile::torch {

namespace nb = nanobind;

/// A function of `fusile._pytorch`, the one package that uses PyTorch's private Python APIs.
nb::object pytorch_helper(const char* module, const char* name);

bool profiler_is_running();

/// Lets Python's signal handlers run, so that Ctrl-C raises. It may be called without the GIL.
Interruption python_signals();

nb::object to_python(DType dtype);
nb::object to_python(Device device);
/// Opaque for a `torch.dtype` that kernels cannot hold, and nothing for any other object.
std::optional<DType> dtype_from_python(nb::handle object);
/// Nothing unless it is a `torch.device` that kernels run on.
std::optional<Device> device_from_python(nb::handle object);

/// How a value crosses between Python and a program.
enum class Kind : uint8_t {
  Tensor,  ///< as a RawTensor. None stands for an undefined one.
  Object,  ///< as a PyObject
  Unused,
};

/// Kernels read memory, and the C ABI does not tell that a tensor is a lazily negated view of it.
nb::object without_negation(nb::object tensor);

Handle tensor_from_python(const nb::object& tensor);
/// The handle may be dropped without the GIL.
Handle own_object(nb::object object);

std::vector<Handle> from_python(std::span<const nb::object> objects, std::span<const Kind> kinds);
std::vector<nb::object> to_python(std::span<const Handle> values, std::span<const Kind> kinds);

}  // namespace fusile::torch
