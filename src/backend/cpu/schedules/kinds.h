#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/schedules/lowering.h"
#include "kernel/schedule/kinds.h"

namespace fusile::cpu {

extern const ScheduleKinds<CpuInfo, Lowered> kKinds;

}  // namespace fusile::cpu
