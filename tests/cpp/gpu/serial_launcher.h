#pragma once

#include <vector>

#include "kernel/target.h"
#include "reference/tensor.h"

namespace fusile::gpu {

/// The default stream, and scratch memory on the host.
class SerialLauncher : public Launcher {
 public:
  int thread_count() override { return 1; }
  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) override { work(0, count); }
  void* stream(Device /*device*/) override { return nullptr; }
  void* scratch(Device /*device*/, int64_t bytes) override {
    return scratch_.emplace_back(reference::Tensor::allocate(DType::UInt8, {bytes}, {1})).data;
  }

 private:
  std::vector<reference::Tensor> scratch_;
};

}  // namespace fusile::gpu
