#pragma once

#include <string_view>

#include "backend/gpu/launch.h"
#include "kernel/schedule/knobs.h"
#include "kernel/target.h"

namespace fusile::gpu {

/// A team of threads within one warp walks each row, one element each at a time, and carries the total along. A team of
/// one suits rows that lie side by side in memory.
struct Scan {
  static constexpr std::string_view kind = "scan";

  int team;   ///< a power of two, at most a warp
  int teams;  ///< in a block, a power of two; together they fill whole warps
  int unroll;

  void each_knob(auto visit) {
    visit("team", team);
    visit("teams", teams);
    visit("unroll", unroll);
  }
};

Lowered lower(const Body& body, const Assumptions& assumptions, const Scan& how);

}  // namespace fusile::gpu
