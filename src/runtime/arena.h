#pragma once

#include "runtime/execution_plan.h"

namespace fusile {

/// Where the CPU's temporaries of one call lie in a single block. Two share bytes only if no step needs both.
struct Arena {
  std::vector<int64_t> offsets;  ///< by storage, and multiples of 64
  int64_t bytes = 0;
};

/// No size may depend on data.
Arena plan_arena(const ExecutionPlan& plan, std::span<const int64_t> sizes);

}  // namespace fusile
