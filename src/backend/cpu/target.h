#pragma once

#include <memory>

#include "backend/cpu/cpu_info.h"
#include "kernel/target.h"

namespace fusile::cpu {

/// The back end for a processor whose code this process can run.
std::shared_ptr<const Target> make_target(CpuInfo processor = host_cpu());

}  // namespace fusile::cpu
