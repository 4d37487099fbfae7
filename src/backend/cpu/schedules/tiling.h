#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernel/code/emitter.h"
#include "kernel/patterns/accesses.h"

namespace fusile::cpu {

/// The part of a line that lies in one tile.
struct Segment {
  Emitter emitter;  ///< with every axis placed but the line's own
  Expr line;        ///< which of all the lines it is
  Expr first;
  Expr length;
  int64_t divisor;  ///< of the length
};

/// One vector of points in a segment.
struct Points {
  Emitter emitter;
  Expr column;   ///< of each lane, within the line
  int unrolled;  ///< which vector of its loop's trip it is
};

/// Walks some axes as lines that are cut into tiles. With axes [5, 6, 100], one inner axis and tiles of 4 by 64, there
/// are 30 lines of 100 points, and 5 * 2 * 2 tiles. Tiles are numbered in the order of the axes.
class Tiling {
 public:
  struct Tile {
    int64_t inner_axes;  ///< flattened into a line; with none, a line is one point
    int64_t rows;
    int64_t columns;
    int64_t lanes;
  };
  Tiling(const Body& body, std::span<const int> axes, const Tile& tile);

  Expr tile_count() const { return element_count(grid_); }
  Expr line_count() const { return planes_ * height_; }
  const Expr& line_length() const { return width_; }
  int lanes() const { return lanes_; }

  /// Emits a loop over the segments of a tile. What is the same along a segment has been hoisted.
  void for_each_segment(CodeBuilder& code, const Emitter& outside, const Expr& tile,
                        const std::function<void(Segment&)>& visit) const;
  /// Emits a loop over whole vectors, `unroll` at a time, and a masked one over what is left.
  void sweep(CodeBuilder& code, const Segment& segment, int unroll, const std::function<void(Points&)>& visit) const;
  /// A sweep for streaming stores, which need alignment: a masked vector first leads up to the point where the body's
  /// `offset` is a multiple of the lanes.
  void sweep_aligned(CodeBuilder& code, Segment segment, const Expr& offset, int unroll,
                     const std::function<void(Points&)>& visit) const;

  /// Whether the access moves by one element for each step along a line.
  bool is_consecutive(const Access& access) const;
  /// Prefetches what the body's consecutive loads, but for small broadcast ones, read `ahead` elements past a vector of
  /// points.
  void prefetch(CodeBuilder& code, Emitter points, int64_t ahead) const;
  /// Prefetches what any consecutive load reads at these points of the tile below, and a store writes in the next row.
  void prefetch_below(CodeBuilder& code, Emitter& points) const;

 private:
  Points points_at(CodeBuilder& code, const Segment& segment, const Expr& vector, int unrolled, bool masked) const;

  const Body& body_;
  Tile tile_;
  std::vector<int> plane_axes_;
  std::vector<int> row_axis_;  ///< one or none
  std::vector<int> inner_axes_;
  Expr planes_;
  Expr height_;
  Expr width_;
  Shape grid_;
  int lanes_;
};

/// Prefetches what the access will touch `steps` further along `axis` than at `points`, if that is a fixed distance.
void prefetch_along(const Body& body, CodeBuilder& code, Emitter& points, const Access& access, int axis,
                    int64_t steps);

}  // namespace fusile::cpu
