#pragma once

#include <span>
#include <vector>

#include "kernel/code/emitter.h"

// The loads and stores of a tile. Each point asks for single elements. Those whose offsets differ by a constant are
// sorted into aligned vectors, and each vector is one access. With vectors of 4:
//
//     wanted      b-1  b  b+1  b+2  b+3  b+4         b is a multiple of 4
//     loaded      [b-1]  [b .. b+3]  [b+4]
namespace fusile::gpu {

struct TilePoint {
  Emitter emitter;
  /// By axis: where it lies within the tile, or 0 along an axis that the tiles divide.
  std::vector<int> ragged_steps;
};

/// A tile in the code of one thread.
struct ThreadTile {
  const Body& body;
  CodeBuilder& code;
  std::span<const int> lengths;
  Shape place;  ///< by axis, counted in tiles

  /// A point that stands on no axis yet.
  TilePoint start() const;
  /// `from` at each of the tile's positions along `axes`, the last of which moves fastest.
  std::vector<TilePoint> spread(const TilePoint& from, std::span<const int> axes) const;
  /// The mask of the points with these `ragged_steps` that lie within the domain along `axes`.
  Reg exists(std::span<const int> ragged_steps, AxisSet axes = ~AxisSet{0}) const;
};

/// Binds these loads at each of the points.
void load_tile(const ThreadTile& tile, std::span<TilePoint> points, std::span<const TermId> loads);

/// Makes these stores at each of the points that exists.
void store_tile(const ThreadTile& tile, std::span<TilePoint> points, std::span<const int> stores);

}  // namespace fusile::gpu
