#pragma once

#include <vector>

#include "cuda/gpu.h"
#include "kernel/target.h"

namespace fusile::cuda {

/// The schedule that should be fastest at the hinted sizes. It is right at any size.
Schedule choose_schedule(const Body& body, const Facts& facts, const Gpu& gpu);

/// Legal schedules that between them reach every path of the lowerings, even on a small body.
std::vector<Schedule> alternative_schedules(const Body& body);

}  // namespace fusile::cuda
