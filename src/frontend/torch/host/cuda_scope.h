#pragma once

#include "runtime/host.h"

namespace fusile::torch {

/// While it lives, a GPU is PyTorch's current device on this thread, and its context is the driver's.
class CudaScope {
 public:
  explicit CudaScope(int device_index);

  int device_index() const { return device_index_; }
  /// PyTorch's current CUstream for the device.
  void* stream() const;

 private:
  int device_index_;
  Handle guard_;
};

}  // namespace fusile::torch
