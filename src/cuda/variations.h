#pragma once

#include "cuda/gpu.h"
#include "kernel/target.h"

namespace fusile::cuda {

/// `Target::variations`.
std::vector<Schedule> variations_of(const Body& body, const Facts& facts, const Schedule& schedule, const Gpu& gpu);

}  // namespace fusile::cuda
