#pragma once

#include "backend/cpu/cpu_info.h"
#include "kernel/schedule/neighbours.h"

// What the tuner tries, for each kind of schedule.

namespace fusile::cpu {

void vary_grain(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours);
void vary_horizontal(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours);
void vary_matmul(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours);
void vary_transpose(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours);
void vary_reduction(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours);
void vary_pointwise(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours);

}  // namespace fusile::cpu
