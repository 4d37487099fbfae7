#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/gpu/gpu_info.h"
#include "kernel/target.h"

namespace fusile::gpu {

/// Starts the function at position `entry` of a loaded source. `arguments` points at each argument's value.
using Module = std::function<void(int entry, unsigned blocks, unsigned threads, void** arguments, void* stream)>;

/// Lowered unless there are no blocks. Throws Error if there are more than a grid can have.
void start(const Module& module, int entry, int64_t blocks, int threads, void** arguments, void* stream);

/// A `__global__` function.
struct Entry {
  std::string name;
  int64_t dynamic_shared_bytes = 0;  ///< what each launch must supply
};

/// Makes functions of a source ready to launch. It is called from many threads.
using Loader = std::function<Module(const std::string& source, const std::vector<Entry>& entries)>;

/// The whole back end but for what runs its source, so that tests can run that without a GPU.
std::shared_ptr<const Target> make_backend(const GpuInfo& gpu, Loader load);

}  // namespace fusile::gpu
