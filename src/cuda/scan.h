#pragma once

#include <string_view>

#include "cuda/launch.h"
#include "kernel/target.h"

namespace fusile::cuda {

/// A team of threads within one warp walks each row, one element each at a time, and carries the total along. A team of
/// one suits rows that lie side by side in memory.
struct Scan {
  static constexpr std::string_view kKind = "scan";

  int team;   ///< a power of two, at most a warp
  int teams;  ///< in a block, a power of two; together they fill whole warps
  int unroll;

  static Scan from(const Schedule& schedule);
  Schedule schedule() const;
};

Launches lower(const Body& body, const Facts& facts, const Scan& how);

}  // namespace fusile::cuda
