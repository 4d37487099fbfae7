#pragma once

#include <span>
#include <vector>

#include "fuse/merge.h"

namespace fusile {

/// Where to cut the graph so that fusion keeps little more memory in use than eager does. None if `fusion`, which has
/// `peak` bytes in use at its worst, does so already. Each fence lies just before the node that it names.
std::vector<ValueId> place_fences(const Graph& graph, const BufferAssignment& assignment, const Fusion& fusion,
                                  int64_t peak);

/// The layouts with each value staged that would keep a temporary alive past a fence if it were computed later.
BufferAssignment staged_at_fences(const Graph& graph, BufferAssignment assignment, std::span<const ValueId> fences);

}  // namespace fusile
