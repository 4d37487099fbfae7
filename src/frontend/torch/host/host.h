#pragma once

#include <optional>

#include "frontend/torch/host/abi.h"
#include "frontend/torch/host/cuda_scope.h"
#include "runtime/host.h"
#include "runtime/overlap.h"

namespace fusile::torch {

/// Takes over a reference to one of PyTorch's tensors.
Handle own_tensor(RawTensor tensor);

/// Of a strided tensor of any dtype. It is valid as long as the tensor is.
Footprint footprint_of(RawTensor tensor);

bool is_on(RawTensor tensor, Device device);

/// PyTorch as a host. A handle holds a RawTensor or, for an opaque value, a PyObject. No method needs the GIL.
class TorchHost : public Host {
 public:
  explicit TorchHost(bool is_profiled, bool has_ruled_out_overlap = false)
      : is_profiled_(is_profiled), has_ruled_out_overlap_(has_ruled_out_overlap) {}

  Handle allocate(Device device, const Geometry& geometry) override;
  Handle wrap(void* data, const Geometry& geometry) override;
  Handle view(const Handle& tensor, const Geometry& geometry, int64_t byte_offset) override;
  Handle share(const Handle& value, DType dtype) override;
  /// An undefined tensor is Opaque.
  Geometry geometry(const Handle& tensor) override;
  void* data(const Handle& tensor, bool for_writing) override;
  void copy(const Handle& to, const Handle& from) override;
  bool has_ruled_out_overlap() const override { return has_ruled_out_overlap_; }
  Handle begin_step(size_t number, const std::string& name) override;

  int thread_count() override;
  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) override;
  void* stream(Device device) override;

 private:
  const Abi& abi_ = abi();
  bool is_profiled_;
  bool has_ruled_out_overlap_;
  std::optional<CudaScope> cuda_;
};

}  // namespace fusile::torch
