#pragma once

#include <deque>
#include <span>
#include <vector>

#include "runtime/execution_plan.h"
#include "runtime/variants.h"

namespace fusile {

/// Runs a plan once, as `Program::run` describes. `kernels` are indexed by `ExecutionPlan::Launch::source`.
std::vector<Handle> execute(const ExecutionPlan& plan, const std::deque<Variants>& kernels, Host& host,
                            std::vector<Handle> inputs, std::span<int64_t> sizes);

}  // namespace fusile
