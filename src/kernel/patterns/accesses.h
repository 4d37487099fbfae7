#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernel/body/body.h"

// What a body does to memory and how much it computes: the assumptions behind schedules and the cost model. All figures
// use the hints of symbolic sizes.
namespace fusile {

/// A load or a store.
struct Access {
  int buffer;
  Expr offset;
  AxisSet axes;
  bool is_store;
  double bytes;  ///< of the distinct elements that it touches
  int id;        ///< of its term, or of its store
};
std::vector<Access> accesses(const Body& body);
inline Access first_store(const Body& body) {
  return {body.stores[0].buffer, body.stores[0].offset, body.stores[0].axes, true};
}

/// How far the access moves per step along `axis`, if that is the same everywhere.
std::optional<Expr> stride_along(const Body& body, const Access& access, int axis);

/// The distance between neighbours along `axis`, or 0 if there is no one distance.
int64_t hinted_stride(const Body& body, const Access& access, int axis);
/// The distance between neighbours along `axis`, near the start of the domain. It is 0 if the access does not move,
/// and very large where an index tensor decides.
double typical_stride(const Body& body, const Access& access, int axis);

/// The axes of the set, from the largest stride of the access to the smallest.
std::vector<int> by_stride(const Body& body, const Access& access, AxisSet set);

/// Whether the access moves by the same distance for each step along the flattened `axes`.
bool is_linear(const Body& body, const Access& access, std::span<const int> axes);

/// All axes, outermost first, nested so that the most bytes are visited in memory order.
std::vector<int> memory_order(const Body& body);

/// How many of the last axes of `order` act as one axis: every access is linear in their flattened position.
int mergeable_suffix(const Body& body, std::span<const int> order);

/// The extents of some axes. `unflatten_index(position, extents(body, axes))` walks them as one loop.
Shape extents(const Body& body, std::span<const int> axes);

/// The number of points along `axes`.
double point_count(const Body& body, AxisSet axes);

/// The cost of one term, in additions.
int work_of(const Term& term);
/// The cost of the whole kernel, in additions, if each term is computed once for each point that it varies over.
double total_work(const Body& body);

}  // namespace fusile
