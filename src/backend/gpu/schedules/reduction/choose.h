#pragma once

#include <vector>

#include "backend/gpu/schedules/reduction/reduction.h"

namespace fusile::gpu {

/// The schedule that should be fastest at the hinted sizes.
Reduction choose_reduction(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu);

/// The same with and without peeling, if peeling gives wider vectors. Otherwise none.
std::vector<Reduction> ways_to_align(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu);

/// Schedules with the vectors of `how` that hold the rows which it reads twice: in the registers of a cluster, or in
/// the shared memory of a block or a cluster. One that already does is also offered without. Some may not be legal.
std::vector<Reduction> ways_to_hold(const Body& body, const Reduction& how, const GpuInfo& gpu);

}  // namespace fusile::gpu
