#pragma once

#include <array>
#include <vector>

#include "kernel/schedule/kinds.h"
#include "kernel/schedule/tile_phases.h"

namespace fusile {

/// A transposition's domain, cut into boxes. A phase walks a box as (rest, other side, own side, common).
class Tiles {
 public:
  /// The dimensions. 0 and 1 are the sides.
  static constexpr int kCommon = 2;
  static constexpr int kRest = 3;
  /// A tile's length along each dimension. Any positive ones are legal.
  using Lengths = std::array<int64_t, 4>;

  Tiles(const Body& body, const Transposition& transposition, const Lengths& lengths);

  static void each_knob(Lengths& lengths, auto visit) {
    constexpr std::array kNames{"tile_0", "tile_1", "tile_common", "tile_rest"};
    for (size_t dimension = 0; dimension < kNames.size(); ++dimension) visit(kNames[dimension], lengths[dimension]);
  }

  const Lengths& lengths() const { return lengths_; }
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

/// Whether the kernel is one body with a transposition.
bool transposes(const Bundle& kernel);

/// What `choose` offers for the body's transposition, unless it has none or needs no tiles.
Offer offer_tiles(const Body& body, const std::function<Offer(const Transposition&)>& choose);

/// Halves and doubles the sides of a tile, through which at most `most_bytes` may cross. A side stays a multiple of 16,
/// or else as it is.
void vary_tiles(const Body& body, const Tiles::Lengths& lengths, int64_t most_bytes, Neighbours& neighbours);

}  // namespace fusile
