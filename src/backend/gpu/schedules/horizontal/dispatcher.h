#pragma once

#include <span>
#include <string>

#include "backend/gpu/launch.h"

namespace fusile::gpu {

/// The kernel that looks up a unit in a table of so many words, and calls its family's function.
std::string print_dispatcher(const std::string& name, std::span<const Launch> families, size_t words, int threads,
                             bool interleaved);

}  // namespace fusile::gpu
