#pragma once

#include <vector>

#include "fuse/merge.h"

namespace fusile {

/// Decides which independent kernels share a launch: those that write parts of one tensor, look-alikes, updates in
/// place, and small ones. Returns all the steps, by their positions, as launches in an order that is safe to run.
std::vector<std::vector<int>> fuse_horizontally(const Fusion& fusion, const BufferAssignment& assignment);

}  // namespace fusile
