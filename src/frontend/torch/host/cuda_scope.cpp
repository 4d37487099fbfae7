#include "frontend/torch/host/cuda_scope.h"

#include "frontend/torch/host/abi.h"
#include "runtime/gpu/driver.h"

namespace fusile::torch {
namespace {

struct CudaAbi {
  const char* torch = library_of(Device::Kind::Cuda);
  Symbol<Status(int32_t index, void** guard)> create_guard{"aoti_torch_create_cuda_guard", torch};
  Symbol<Status(void* guard)> delete_guard{"aoti_torch_delete_cuda_guard", torch};
  Symbol<Status(int32_t index, void** stream)> current_stream{"aoti_torch_get_current_cuda_stream", torch};
};

const CudaAbi& cuda_abi() {
  static const CudaAbi instance;
  return instance;
}

}  // namespace

CudaScope::CudaScope(int device_index)
    : device_index_(device_index),
      guard_(query<void*>(cuda_abi().create_guard, device_index), [](void* guard) { cuda_abi().delete_guard(guard); }) {
  // The guard does nothing if the device is already current. Device 0 is so on a new thread, which has no context yet.
  gpu::provide_context(device_index);
}

void* CudaScope::stream() const { return query<void*>(cuda_abi().current_stream, device_index_); }

}  // namespace fusile::torch
