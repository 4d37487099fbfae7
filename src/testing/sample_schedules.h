#pragma once

#include "kernel/target.h"

namespace fusile {

/// Legal schedules, whatever their speed, that between them reach every path of the lowerings even on a small kernel.
std::vector<Schedule> sample_schedules(const Target& target, const Bundle& kernel);

}  // namespace fusile
