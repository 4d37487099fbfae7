#pragma once

#include "fuse/merge.h"
#include "fuse/order.h"
#include "fuse/plan/plan.h"

// What each pass has made, for people to read.

namespace fusile {

/// With `roots`, it also says which values those are.
std::string describe(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots = {});
std::string to_text(const Fusion& fusion);
std::string to_text(const LaunchOrder& order);
std::string to_text(const Plan& plan);

}  // namespace fusile
