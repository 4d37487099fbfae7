#pragma once

#include "backend/gpu/gpu_info.h"
#include "kernel/target.h"

namespace fusile::gpu {

/// `Target::variations`.
std::vector<Schedule> neighbours_of(const Body& body, const Assumptions& assumptions, const Schedule& schedule,
                                    const GpuInfo& gpu);

}  // namespace fusile::gpu
