#pragma once

#include <span>
#include <string>

#include "cuda/launch.h"

namespace fusile::cuda {

/// One CUDA C++ source, without includes, that holds a `__global__` function for each launch. A function takes the
/// argument buffers, then the sizes as `long long`.
std::string print(std::span<const Launch> launches);

}  // namespace fusile::cuda
