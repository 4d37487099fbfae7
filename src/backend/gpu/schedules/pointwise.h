#pragma once

#include <string_view>

#include "backend/gpu/launch.h"
#include "kernel/schedule/knobs.h"
#include "kernel/target.h"

namespace fusile::gpu {

/// The domain, flattened in memory order and cut into vectors. Each block takes `threads * unroll` vectors in a row.
/// A vector may straddle rows: operands that are dense stay contiguous whatever the width, and others are gathered.
struct Pointwise {
  static constexpr std::string_view kind = "pointwise";

  int threads;
  int lanes;   ///< a power of two, at most `threads`
  int unroll;  ///< vectors for each thread
  /// If not 0, so many of the innermost axes are columns, whose count `lanes` must divide. A thread then keeps to one
  /// vector of columns and steps along the next axis, so what does not vary along that axis is computed once.
  int column_axes = 0;

  void each_knob(auto visit) {
    visit("threads", threads);
    visit("lanes", lanes);
    visit("unroll", unroll);
    visit("column_axes", column_axes);
  }
};

Lowered lower(const Body& body, const Assumptions& assumptions, const Pointwise& how);

}  // namespace fusile::gpu
