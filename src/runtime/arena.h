#pragma once

#include "runtime/execution_plan.h"

namespace fusile {

/// Where the Pooled temporaries of one call lie in a single block. Two share bytes only if no step needs both.
struct Arena {
  std::vector<int64_t> offsets;  ///< by storage
  int64_t bytes = 0;
};

/// No size may depend on data.
Arena plan_arena(const ExecutionPlan& plan, std::span<const int64_t> sizes, int64_t alignment);

/// Makes all that the plan allocates Pooled, so that its host says where each lies. The outputs stay out of the arena.
void pool_all_memory(ExecutionPlan& plan);

}  // namespace fusile
