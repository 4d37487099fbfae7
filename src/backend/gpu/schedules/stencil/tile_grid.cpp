#include "backend/gpu/schedules/stencil/tile_grid.h"

#include <algorithm>
#include <cmath>

#include "kernel/patterns/stencil.h"

namespace fusile::gpu {
namespace {

/// The axis along which the access moves least, or else the first.
int innermost_of(const Body& body, const Access& access, std::span<const int> axes) {
  return *std::ranges::min_element(axes, {}, [&](int axis) {
    const double stride = mean_stride(body, access, axis);
    return stride > 0 ? stride : HUGE_VAL;
  });
}

}  // namespace

std::vector<int> thread_order(const Body& body) {
  const std::vector<int> taps = find_window(body).value().taps;
  std::vector<Access> all = accesses(body);
  const Access largest = *std::ranges::max_element(all, {}, &Access::bytes);
  std::erase_if(all, [&](const Access& access) { return 4 * access.bytes < largest.bytes; });
  // A store leads if one is large, since its index is neither clamped nor divided.
  const Access& lead = all.back().is_store ? all.back() : largest;

  std::vector<int> order = by_stride(body, lead, ~set_of(taps));
  std::stable_partition(order.begin(), order.end(), [&](int axis) { return (lead.axes >> axis & 1) == 0; });
  const auto disagrees = [&](const Access& access) {
    return (access.axes >> order.back() & 1) != 0 && innermost_of(body, access, order) != order.back();
  };
  if (const auto rival = order.empty() ? all.end() : std::ranges::find_if(all, disagrees); rival != all.end()) {
    const auto second = std::ranges::find(order, innermost_of(body, *rival, order));
    std::rotate(second, second + 1, order.end() - 1);
  }
  // Threads that differ in a tap alone load the same elements, so they should run at about the same time.
  order.insert(order.end() - (order.empty() ? 0 : 1), taps.begin(), taps.end());
  return order;
}

TileGrid::TileGrid(const Body& body, const Stencil& how, std::span<const int> order, AxisSet set)
    : counts_(body.axes.size(), 1) {
  for (const int axis : order) {
    if ((set >> axis & 1) == 0) continue;
    axes_.push_back(axis);
    counts_[axis] = ceil_div(body.axes[axis].extent, how.lengths[axis]);
    if (counts_[axis] == 1) continue;
    moved_.push_back(axis);
    digits_.push_back(counts_[axis]);
  }
  if (how.band == 0 || moved_.size() < 2) return;
  const Expr band = std::min<int64_t>(how.band, std::max<int64_t>(digits_.back().hint(), 1));
  const int innermost = moved_.back();
  digits_.back() = band;
  digits_.insert(digits_.end() - 2, ceil_div(counts_[innermost], band));
  moved_.insert(moved_.end() - 2, innermost);
}

Shape TileGrid::place_of(const Expr& number) const {
  const Shape digits = unflatten_index(number, digits_);
  Shape place(counts_.size());
  for (size_t i = 0; i < digits.size(); ++i) place[moved_[i]] = place[moved_[i]] * digits_[i] + digits[i];
  return place;
}

bool lies_across(const Body& body, const Stencil& how, std::span<const int> order) {
  const auto is_cut = [&](int axis) { return !known_at_most(body.axes[axis].extent, how.lengths[axis]); };
  const auto innermost = std::find_if(order.rbegin(), order.rend(), is_cut);
  return innermost == order.rend() || !body.axes[*innermost].reduced;
}

}  // namespace fusile::gpu
