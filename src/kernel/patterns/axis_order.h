#pragma once

#include <vector>

#include "kernel/body/body.h"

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

/// A pointwise body's axes as its first store sees them: a row is a run of consecutive elements.
struct OutputOrder {
  std::vector<int> rows;
  std::vector<int> columns;
  Expr row_count;
  Expr row_length;
};
OutputOrder order_by_output(const Body& body);

}  // namespace fusile
