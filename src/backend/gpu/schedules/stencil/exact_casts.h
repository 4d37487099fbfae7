#pragma once

#include "kernel/body/body.h"

namespace fusile::gpu {

/// `relu` of a 16-bit float widens it, takes a maximum, and rounds, and then the window widens it again. That rounding
/// changes nothing, so this has the window read the maximum. The body must have no index that comes from memory.
Body without_exact_casts(const Body& body);

}  // namespace fusile::gpu
