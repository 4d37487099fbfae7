#pragma once

#include <set>

#include "fuse/plan/plan.h"

namespace fusile {

/// Whether the library may still look at the call's operands, or have a result share their memory, once it has
/// returned.
bool lets_memory_escape(const Plan::CallStep& step);

/// Has kernels store their results over temporaries that they are the last to read, wherever each element is replaced
/// by one that is computed at the same point. That saves the memory, and on a CPU the fetching of a second buffer.
///
/// It comes after all planning and tuning, since it alone makes a kernel depend on the order of the steps.
///
/// The `donated` inputs count as temporaries too. But each call decides whether it really stores over one.
Plan reuse_dead_buffers(Plan plan, const std::set<int>& donated = {});

}  // namespace fusile
