#include "torch/cuda_scope.h"

#include "torch/abi.h"

namespace fusile::torch {
namespace {

struct CudaAbi {
  const char* torch = library_of(Device::Kind::Cuda);
  Symbol<Status(int32_t index, void** guard)> create_guard{"aoti_torch_create_cuda_guard", torch};
  Symbol<Status(void* guard)> delete_guard{"aoti_torch_delete_cuda_guard", torch};
  Symbol<Status(int32_t index, void** stream)> current_stream{"aoti_torch_get_current_cuda_stream", torch};

  const char* driver = "libcuda.so.1";
  Symbol<Status(void** context)> get_context{"cuCtxGetCurrent", driver};
  Symbol<Status(void* context)> set_context{"cuCtxSetCurrent", driver};
  Symbol<Status(int* device, int index)> get_device{"cuDeviceGet", driver};
  Symbol<Status(void** context, int device)> primary_context{"cuDevicePrimaryCtxRetain", driver};
};

const CudaAbi& cuda() {
  static const CudaAbi instance;
  return instance;
}

}  // namespace

CudaScope::CudaScope(int device_index)
    : device_index_(device_index),
      guard_(query<void*>(cuda().create_guard, device_index), [](void* guard) { cuda().delete_guard(guard); }) {
  // The guard does nothing if the device is already current. Device 0 is so on a new thread, which has no context yet.
  void* context = query<void*>(cuda().get_context);
  if (context != nullptr) return;
  int device = 0;
  check(cuda().get_device(&device, device_index), "find its GPU");
  check(cuda().primary_context(&context, device), "provide a CUDA context");
  check(cuda().set_context(context), "make its CUDA context current");
}

void* CudaScope::stream() const { return query<void*>(cuda().current_stream, device_index_); }

}  // namespace fusile::torch
