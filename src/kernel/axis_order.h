#pragma once

#include <vector>

#include "kernel/body.h"

namespace fusile {

/// A body's axes in memory order, outermost first. A row is all the points that share a position on the kept axes.
/// Ordered axes are in neither list.
struct AxisOrder {
  std::vector<int> kept;
  std::vector<int> reduced;
  bool innermost_is_kept = true;
  Expr row_count;
  Expr row_length;
};
AxisOrder order_axes(const Body& body);

}  // namespace fusile
