#pragma once

#include <array>
#include <vector>

#include "kernel/schedule/tile_phases.h"
#include "kernel/target.h"

namespace fusile {

/// A transposition's domain, cut into boxes. A phase walks a box as (rest, other side, own side, common).
class Tiles {
 public:
  static constexpr std::string_view kKind = "transpose";
  /// The dimensions. 0 and 1 are the sides.
  static constexpr int kCommon = 2;
  static constexpr int kRest = 3;
  /// A tile's length along each dimension. Any positive ones are legal.
  using Lengths = std::array<int64_t, 4>;

  Tiles(const Body& body, const Transposition& transposition, const Lengths& lengths);
  /// With the lengths that `schedule` has.
  Tiles(const Body& body, const Transposition& transposition, const Schedule& schedule);
  /// A schedule that holds the lengths, for a target to add its own knobs to.
  Schedule schedule() const;

  const std::vector<int>& axes(int dimension) const { return axes_[dimension]; }
  const Expr& extent(int dimension) const { return extents_[dimension]; }
  int64_t length(int dimension) const { return lengths_[dimension]; }
  bool is_whole(int dimension) const { return extents_[dimension] == lengths_[dimension]; }
  int64_t points() const { return lengths_[0] * lengths_[1] * lengths_[kCommon] * lengths_[kRest]; }
  static std::array<int, 4> walk(int side) { return {kRest, 1 - side, side, kCommon}; }

  Expr count() const;
  /// Where a tile starts, by dimension. Tiles are numbered in the order in which `side` walks.
  Shape origin(const Expr& number, int side) const;

 private:
  std::array<std::vector<int>, 4> axes_;
  std::array<Expr, 4> extents_;
  Lengths lengths_;
};

/// Lengths for a tile of about `points` points, a power of two. A short dimension is taken whole, so that a walk goes
/// on into the next one without a gap, and the others grow to make up for it. Otherwise the tile is `width` long on
/// `side`.
Tiles::Lengths fit_tile(const Body& body, const Transposition& transposition, int64_t points, int side, int64_t width);

/// The schedule that `choose` gives for the body's transposition, or else `plain`, with the reason as its remark.
Schedule tiled_or(Schedule plain, const Body& body,
                  const std::function<std::variant<Schedule, Refusal>(const Transposition&)>& choose);

/// Small tiles, which have ragged edges and several neighbours even in a small body.
std::vector<Tiles::Lengths> spread_of_tiles();

}  // namespace fusile
