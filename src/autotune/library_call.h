#pragma once

#include "fuse/plan/plan.h"
#include "runtime/host.h"

namespace fusile::autotune {

/// Whether the call can run on any floats that the CPU is given, and leaves no trace.
bool is_safe_to_time(const Plan::CallStep& step);

/// The tensors that a call is handed: its operands, and its result if it fills that.
std::vector<Place> buffers_of(const Plan::CallStep& step);

/// Runs one launch of a kernel, or what may stand in for it.
using Runnable = std::function<void(std::span<void* const> buffers, std::span<const int64_t> sizes)>;

/// Makes the call on those buffers, when every size has its hint.
Runnable as_runnable(const Plan::CallStep& step, Host& host);

}  // namespace fusile::autotune
