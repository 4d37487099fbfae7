#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "graph/scalar.h"

// The part of PyTorch's stable C ABI that Fusile uses. Every symbol exists from PyTorch 2.11 on.
namespace fusile::torch {

using RawTensor = void*;  ///< AtenTensorHandle
using Status = int32_t;   ///< zero on success

/// Finds a symbol in a library that the process has already loaded. Throws Error if it is missing.
void* find_symbol(const char* library, const std::string& name);
/// The library that holds PyTorch's kernels for a kind of device.
const char* library_of(Device::Kind kind);

template <class Signature>
class Symbol {
 public:
  Symbol(const std::string& name, const char* library = library_of(Device::Kind::Cpu))  // NOLINT(*-explicit-*)
      : function_(reinterpret_cast<Signature*>(find_symbol(library, name))) {}
  auto operator()(auto... arguments) const { return function_(arguments...); }

 private:
  Signature* function_;
};

/// An operator's kernel for a device. Its signature is that of the arguments that it is called with, as in c_shim_cpu.h
/// and c_shim_cuda.h.
class Shim {
 public:
  Shim(const std::string& name, Device device)
      : address_(
            find_symbol(library_of(device.kind), (device == kHost ? "aoti_torch_cpu_" : "aoti_torch_cuda_") + name)) {}

  template <class... Parameters>
  Status operator()(Parameters... arguments) const {
    return reinterpret_cast<Status (*)(Parameters...)>(address_)(arguments...);
  }

 private:
  void* address_;
};

/// PyTorch's name for each DType but Opaque.
constexpr std::array kDTypeNames{"bool",    "uint8",    "int8",    "int16",   "int32",         "int64",
                                 "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"};

struct Abi {
  Abi();

  using Ints = const int64_t*;
  Symbol<Status(int64_t rank, Ints sizes, Ints strides, int32_t dtype, int32_t device_type, int32_t device_index,
                RawTensor*)>
      empty_strided{"aoti_torch_empty_strided"};
  Symbol<Status(void* data, int64_t rank, Ints sizes, Ints strides, int64_t offset, int32_t dtype, int32_t device_type,
                int32_t device_index, RawTensor*)>
      from_blob{"aoti_torch_create_tensor_from_blob"};
  /// The offset is added to the tensor's own.
  Symbol<Status(RawTensor, int64_t rank, Ints sizes, Ints strides, int64_t offset, RawTensor*)> reinterpret{
      "aoti_torch__reinterpret_tensor"};
  /// A view with another dtype, of a tensor whose own offset is zero.
  Symbol<Status(RawTensor, int64_t byte_offset, int32_t dtype, int64_t rank, Ints sizes, Ints strides, RawTensor*)>
      retype{"aoti_torch__alloc_from_pool"};
  Symbol<Status(RawTensor*)> undefined_tensor{"aoti_torch_new_uninitialized_tensor"};
  Symbol<Status(RawTensor, RawTensor*)> share{"aoti_torch_new_tensor_handle"};
  Symbol<Status(RawTensor)> release{"aoti_torch_delete_tensor_object"};
  Symbol<Status(RawTensor to, RawTensor from, int32_t non_blocking)> copy{"aoti_torch_copy_"};

  Symbol<Status(RawTensor, bool*)> is_defined{"aoti_torch_is_defined"};
  Symbol<Status(RawTensor, int32_t*)> dtype{"aoti_torch_get_dtype"};
  Symbol<Status(RawTensor, int32_t*)> device_type{"aoti_torch_get_device_type"};
  Symbol<Status(RawTensor, int32_t*)> device_index{"aoti_torch_get_device_index"};
  Symbol<size_t(int32_t dtype)> element_bytes{"aoti_torch_dtype_element_size"};
  Symbol<Status(RawTensor, int64_t*)> rank{"aoti_torch_get_dim"};
  Symbol<Status(RawTensor, int64_t*)> element_count{"aoti_torch_get_numel"};
  Symbol<Status(RawTensor, int64_t**)> sizes{"aoti_torch_get_sizes"};
  Symbol<Status(RawTensor, int64_t**)> strides{"aoti_torch_get_strides"};
  Symbol<Status(RawTensor, int64_t*)> storage_offset{"aoti_torch_get_storage_offset"};
  /// Unlike `mutable_data`, it leaves a copy-on-write tensor shared.
  Symbol<Status(RawTensor, void**)> const_data{"torch_get_const_data_ptr"};
  Symbol<Status(RawTensor, void**)> mutable_data{"torch_get_mutable_data_ptr"};

  Symbol<Status(uint32_t*)> thread_count{"torch_get_num_threads"};
  Symbol<Status(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void* context)>
      parallel_for{"torch_parallel_for"};

  Symbol<Status(const char* name, void* keywords, void* inputs, uint64_t input_count, void** event)> begin_event{
      "aoti_record_function_start"};
  Symbol<Status(void* event)> end_event{"aoti_record_function_end"};

  std::array<int32_t, kDTypeNames.size()> dtype_codes;  ///< by DType
  std::array<int32_t, 2> device_codes;                  ///< by Device::Kind
};

/// PyTorch must have been imported.
const Abi& abi();

/// Throws Error unless `status` is success. PyTorch logs the cause itself.
void check(Status status, const char* action);

/// Calls a function of the ABI whose last parameter receives its result.
template <class Result>
Result query(const auto& function, auto... arguments) {
  Result result{};
  check(function(arguments..., &result), "access a tensor or a device");
  return result;
}

}  // namespace fusile::torch
