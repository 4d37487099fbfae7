#pragma once

#include "runtime/kernel.h"

namespace fusile::gpu {

/// What a block of any GPU may have without asking.
constexpr int64_t kMaxSharedBytes = 48 << 10;

/// A `__global__` function.
struct Entry {
  std::string name;
  int64_t dynamic_shared_bytes = 0;  ///< what each launch must supply
  int shared_percent = 0;            ///< as in KernelImage
};

/// Starts the function at position `entry` of a loaded module. `arguments` points at each argument's value.
/// With `early`, it may start before the last kernel has finished.
using Module =
    std::function<void(int entry, unsigned blocks, unsigned threads, void** arguments, void* stream, bool early)>;

/// Makes functions of a module ready to launch: the driver does, or an emulator. It is called from many threads.
using Loader = std::function<Module(const std::string& code, const std::vector<Entry>& entries)>;

std::unique_ptr<Kernel> load(KernelImage image, const Loader& loader);

}  // namespace fusile::gpu
