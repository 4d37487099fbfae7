#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/cpu_info.h"
#include "kernel/target.h"

// A bundle as one parallel region. Each family is the function that it would be alone, and threads take equal shares
// of the work of all members. Members that are interleaved take turns, each doing its part of a band of rows.
// The knobs are `lanes`, `grain`, `stream`, and `band`: the points in a band, or 0 for one member after another.
namespace fusile::cpu {

/// The heuristic's choice, then others.
std::vector<Schedule> bundle_schedules(const Bundle& bundle, int lanes);

std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                       const Schedule& schedule, const CpuInfo& processor);

}  // namespace fusile::cpu
