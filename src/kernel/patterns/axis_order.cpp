#include "kernel/patterns/axis_order.h"

#include <algorithm>

#include "kernel/patterns/accesses.h"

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

OutputOrder order_by_output(const Body& body) {
  const Access store = first_store(body);
  OutputOrder order{.rows = memory_order(body), .row_length = 1};
  const auto goes_on = [&](int axis) { return stride_along(body, store, axis) == order.row_length; };
  for (auto next = order.rows.end(); (next = std::ranges::find_if(order.rows, goes_on)) != order.rows.end();) {
    order.columns.insert(order.columns.begin(), *next);
    order.row_length *= body.axes[*next].extent;
    order.rows.erase(next);
  }
  order.row_count = element_count(extents(body, order.rows));
  return order;
}

}  // namespace fusile
