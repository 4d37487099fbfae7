#pragma once

#include "backend/cpu/schedules/matmul/packing.h"

// Memory is asked for a block ahead, a few lines on each trip of a tile's loop. Many requests at once would stall the
// arithmetic.

namespace fusile::cpu {

/// Of a block, at one group of its depth.
struct Tile {
  Expr strip;
  Expr panel;
  Expr group;
};

/// A cache line for each trip.
struct Stream {
  int buffer;
  std::function<Expr(const Expr& trip)> offset;
};

/// The tile's share of a block of the factor that gives the rows, or else the columns.
std::vector<Stream> fetch_factor(const Blocking& blocking, const Gemm::Factor& factor, bool gives_rows,
                                 const Block& block, const Depth& depth, const Tile& tile);
std::vector<Stream> fetch_panels(const Blocking& blocking, const Panels& panels, const Tile& tile);

/// Fetches the tile's share of the large tensors that the epilogue will touch, whose lines are too short for the
/// hardware to follow.
void prefetch_for_epilogue(CodeBuilder& code, const Blocking& blocking, const Block& block, const Expr& strip,
                           const Expr& panel);

}  // namespace fusile::cpu
