#pragma once

#include "backend/gpu/schedules/stencil/stencil.h"

namespace fusile::gpu {

/// All axes, in the order in which threads take their tiles, outermost first. If large tensors disagree about the
/// innermost one, the other comes second.
std::vector<int> thread_order(const Body& body);

/// The tiles of some axes, numbered so that neighbouring threads take neighbours in memory.
class TileGrid {
 public:
  /// Of the axes in `set`, with `order` as `thread_order` gives it.
  TileGrid(const Body& body, const Stencil& how, std::span<const int> order, AxisSet set);

  const std::vector<int>& axes() const { return axes_; }
  Expr count() const { return element_count(digits_); }
  /// By axis of the body: how many tiles it has, and which of those tile `number` lies in. In the last band, that may
  /// be past the end.
  const Shape& counts() const { return counts_; }
  Shape place_of(const Expr& number) const;

 private:
  std::vector<int> axes_;
  Shape counts_;
  /// The axis that each digit of a tile's number moves along. With a band, the innermost axis has two.
  std::vector<int> moved_;
  Shape digits_;
};

/// Whether neighbouring threads had better differ along a kept axis than along a reduced one.
bool lies_across(const Body& body, const Stencil& how, std::span<const int> order);

}  // namespace fusile::gpu
