#pragma once

#include <vector>

#include "fuse/merge.h"

namespace fusile {

struct LaunchOrder {
  std::vector<std::vector<int>> launches;  ///< each a list of the fusion's steps
  int64_t peak;                            ///< the most bytes in use at once, but for inputs
};

/// The launches in an order with a lower peak of memory, if a clearly better one is found. Otherwise they stay in the
/// order of the user's program, which tends to find its operands in a cache.
LaunchOrder order_for_memory(std::vector<std::vector<int>> launches, const Fusion& fusion, const Graph& graph,
                             const BufferAssignment& assignment);

/// The estimate knows nothing of a library's workspace, or of inputs that are freed, so it must fall by a margin.
inline bool is_clearly_lower(int64_t peak, int64_t other) { return peak < other - other / 10; }

}  // namespace fusile
