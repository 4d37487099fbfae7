#pragma once

#include <vector>

#include "cuda/gpu.h"
#include "cuda/pointwise.h"
#include "cuda/reduction.h"

namespace fusile::cuda {

/// Up to `most` lanes along `axes`: enough to fill the widest access, if much of the traffic can use it.
int widest_lanes(const Body& body, const Facts& facts, std::span<const int> axes, int most);

/// How many steps a thread must load at once to be waiting for so many bytes, up to `most`.
int steps_in_flight(const Body& body, int lanes, int bytes, int most);

/// For a body with neither a reduction nor a scan, whatever its layouts.
Pointwise choose_untiled(const Body& body, const Facts& facts, const Gpu& gpu);
Reduction choose_reduction(const Body& body, const Facts& facts, const Gpu& gpu);

/// The schedule that should be fastest at the hinted sizes. It is right at any size.
Schedule choose_schedule(const Body& body, const Facts& facts, const Gpu& gpu);

/// Legal schedules that between them reach every path of the lowerings, even on a small body.
std::vector<Schedule> alternative_schedules(const Body& body);

}  // namespace fusile::cuda
