#include "frontend/torch/host/abi.h"

#include <dlfcn.h>

#include "support/error.h"

namespace fusile::torch {

void* find_symbol(const char* library, const std::string& name) {
  // Python loads PyTorch's libraries locally, so RTLD_DEFAULT does not see them. The handle stays open for good.
  void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) throw Error(text("Fusile needs ", library, ", which PyTorch has not loaded"));
  void* symbol = dlsym(handle, name.c_str());
  if (symbol == nullptr) throw Error(text(library, " lacks ", name, ". Fusile needs PyTorch 2.11 or newer."));
  return symbol;
}

const char* library_of(Device::Kind kind) { return kind == Device::Kind::Cpu ? "libtorch_cpu.so" : "libtorch_cuda.so"; }

Abi::Abi() {
  const auto constant = [](const std::string& name) { return Symbol<int32_t()>(name)(); };
  for (size_t i = 0; i < kDTypeNames.size(); ++i) dtype_codes[i] = constant(text("aoti_torch_dtype_", kDTypeNames[i]));
  device_codes = {constant("aoti_torch_device_type_cpu"), constant("aoti_torch_device_type_cuda")};
}

const Abi& abi() {
  static const Abi instance;
  return instance;
}

void check(Status status, const char* action) {
  if (status != 0) throw Error(text("PyTorch failed to ", action));
}

}  // namespace fusile::torch
