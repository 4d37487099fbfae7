#pragma once

#include <span>

#include "backend/gpu/gpu_info.h"

namespace fusile::gpu {

/// A common GPU of each architecture, which stands for it where kernels are compiled for another machine.
std::span<const GpuInfo> typical_gpus();

}  // namespace fusile::gpu
