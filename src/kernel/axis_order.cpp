#include "kernel/axis_order.h"

#include "kernel/traffic.h"

namespace fusile {

AxisOrder order_axes(const Body& body) {
  AxisOrder order;
  for (const int axis : memory_order(body)) {
    order.innermost_is_kept = !body.axes[axis].reduced && !body.axes[axis].ordered;
    if (!body.axes[axis].ordered) (order.innermost_is_kept ? order.kept : order.reduced).push_back(axis);
  }
  order.row_count = element_count(extents(body, order.kept));
  order.row_length = element_count(extents(body, order.reduced));
  return order;
}

}  // namespace fusile
