#pragma once

#include <array>
#include <cstdint>

#include "kernel/schedule/tiles.h"

namespace fusile::gpu {

/// The order in which a block's threads visit a tile on one side, each taking `lanes` points in a row.
struct Walk {
  int side;
  int lanes;
  /// The tile is visited in strips of this length along the side, so that a warp covers several rows of 128 bytes and
  /// not one long one, whose columns would fall into few banks.
  int64_t strip;

  /// The place within the tile, by dimension, of the point that is visited at `position`.
  Shape place(const Tiles& tiles, const Expr& position) const;
};

/// Where a tile's points lie in shared memory: in the order of the side `home`, with a gap after every few rows.
struct SharedLayout {
  int home;
  int64_t rows_per_gap;
  int64_t gap;

  Expr offset(const Tiles& tiles, const Shape& place) const;
  int64_t elements(const Tiles& tiles) const;
};

/// How many turns the banks need to serve the first two warps of a walk.
int count_turns(const Tiles& tiles, const Walk& walk, const SharedLayout& layout, int element_bytes);

/// The layout that needs the fewest turns on the two walks together.
SharedLayout choose_layout(const Tiles& tiles, const std::array<Walk, 2>& walks, int element_bytes);

}  // namespace fusile::gpu
