#pragma once

#include "fuse/extract.h"

namespace fusile {

/// Puts the group's outputs, nodes and inputs in an order that depends on its structure alone, and its buffers to
/// match.
void order_canonically(Extract& extract);

/// Numbers the group's symbolic sizes from zero, in order of first use, and lists what they were.
void renumber_sizes(Extract& extract);

}  // namespace fusile
