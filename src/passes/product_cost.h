#pragma once

#include "kernel/target_info.h"
#include "passes/epilogues.h"

namespace fusile {

/// Whether the Dot's library has a higher rate than the target's schedule, and yet takes longer with the kernel after
/// it. For `gelu(x @ w)` of [16384, 768] and [768, 3072] on an H100:
///
///     called      108 us of multiplying, and 63 for a kernel that reads 100 MB and writes as much
///     generated   124 us of multiplying, and 23 of the activation that other blocks' products do not hide
bool is_faster_with_epilogue(const Graph& graph, ValueId dot, const EpilogueFinder& epilogues,
                             const TargetInfo& target);

}  // namespace fusile
