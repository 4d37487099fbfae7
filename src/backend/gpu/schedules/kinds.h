#pragma once

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/launch.h"
#include "kernel/schedule/kinds.h"

namespace fusile::gpu {

extern const ScheduleKinds<GpuInfo, Lowered> kKinds;

}  // namespace fusile::gpu
