#pragma once

#include <memory>
#include <vector>

#include "backend/gpu/target.h"

// A bundle as one launch, or one for each full table. Each family is a device function. The kernel's one parameter is
// a table of the members' arguments, in which each block looks up its member. If they are interleaved, each thread
// does. The knobs are `interleaved`, `threads`, `table_words`, the most `lanes` and `unroll` of any member, and the
// rows in a `band`.
namespace fusile::gpu {

/// The heuristic's choice, then others.
std::vector<Schedule> bundle_schedules(const Bundle& bundle, const GpuInfo& gpu);

std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                       const Schedule& schedule, const GpuInfo& gpu, const Loader& load);

}  // namespace fusile::gpu
