#pragma once

#include <span>
#include <string>

#include "backend/gpu/launch.h"

namespace fusile::gpu {

enum class Linkage : uint8_t {
  Kernel,
  Inline,  ///< a device function, whose last two parameters stand for the block and the thread
};

/// One CUDA C++ source, without includes, that holds a `__global__` function for each launch. A function takes the
/// argument buffers, then the sizes as `long long`.
std::string print(std::span<const Launch> launches, Linkage linkage = Linkage::Kernel);

/// How much shared memory the printed function expects its launch to supply.
int64_t dynamic_shared_bytes(const Launch& launch);

}  // namespace fusile::gpu
