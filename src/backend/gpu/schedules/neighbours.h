#pragma once

#include "backend/gpu/gpu_info.h"
#include "kernel/schedule/neighbours.h"

// What the tuner tries, for each kind of schedule.

namespace fusile::gpu {

void vary_horizontal(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);
void vary_horizontal_rows(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);
void vary_scan(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);
void vary_reduction(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);
void vary_transpose(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);
void vary_pointwise(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);

}  // namespace fusile::gpu
