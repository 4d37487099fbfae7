#pragma once

#include "support/cache.h"

namespace fusile::cli {

/// A line for each thing that Fusile can use: what was found, or why nothing was.
std::string diagnose(const std::string& pytorch);

std::string describe(const Cache& cache);

}  // namespace fusile::cli
