#pragma once

#include "kernel/target.h"

namespace fusile::cpu {

/// `Target::variations`, for vector registers of `lanes` float32 values.
std::vector<Schedule> neighbours_of(const Body& body, const Schedule& schedule, int lanes);

}  // namespace fusile::cpu
