#pragma once

#include <string>
#include <vector>

#include "cuda/gpu.h"

namespace fusile::cuda {

/// A device's primary context, which is the one that PyTorch uses. Every method may be called on any thread, whatever
/// context is current there. Failures are thrown as Error.
class Context {
 public:
  explicit Context(int device_index);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  Gpu describe() const;

  /// The CUfunction for each name. The code is never unloaded, since a CUDA graph that the user captured may launch it
  /// after its kernel is gone.
  std::vector<void*> load(const std::string& cubin, const std::vector<std::string>& names) const;

 private:
  int device_ = 0;
  void* handle_ = nullptr;
};

/// Queues a launch and returns. The arguments are copied. The function's context must be current.
void launch(void* function, unsigned blocks, unsigned threads, void** arguments, void* stream);

}  // namespace fusile::cuda
