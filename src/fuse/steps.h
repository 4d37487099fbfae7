#pragma once

#include <vector>

#include "fuse/dependencies.h"
#include "fuse/extract.h"

namespace fusile {

/// A program before any merging: one step for each root and for each library call.
struct Steps {
  /// By step: its root or its Call.
  std::vector<ValueId> values;
  /// By step: the values that a root's kernel loads.
  std::vector<std::vector<ValueId>> loads;
  Dependencies dependencies;
};

/// Orders steps by the memory that they share, by their side effects, and by the data-dependent sizes that they use.
Steps find_steps(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots);

}  // namespace fusile
