#pragma once

#include <vector>

#include "bufferize/buffer_assignment.h"
#include "kernel/schedule/policy.h"
#include "kernel/target.h"

namespace fusile {

/// No kernel computes more nodes than this, which bounds the time to analyse and compile one.
constexpr int kMaxGroupNodes = 320;

/// Store or recompute: the values that are each computed in one place, by value. Every other value is computed again
/// wherever it is used. A root is stored only if it is Required or has a user in another kernel.
std::vector<bool> choose_materialized(const Graph& graph, const BufferAssignment& assignment, const Targets& targets,
                                      FusionPolicy& policy);

}  // namespace fusile
