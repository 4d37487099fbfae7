#pragma once

#include <span>
#include <string>

#include "cuda/launch.h"

namespace fusile::cuda {

enum class Linkage : uint8_t {
  Kernel,
  Inline,  ///< a device function, whose last two parameters stand for the block and the thread
};

/// One CUDA C++ source, without includes, that holds a `__global__` function for each launch. A function takes the
/// argument buffers, then the sizes as `long long`.
std::string print(std::span<const Launch> launches, Linkage linkage = Linkage::Kernel);

}  // namespace fusile::cuda
