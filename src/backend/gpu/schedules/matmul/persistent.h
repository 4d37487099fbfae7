#pragma once

#include "backend/gpu/schedules/matmul/tiling.h"

// A GEMM with `pieces` is persistent: each multiprocessor has one block, which takes every so many tiles. For a depth
// of 1024, tiles of 128 by 256 and 16 pieces, it does this with each:
//
//     for each of the 16 steps:
//       wait for its copies, start to multiply, and wait for the step before
//       start to copy the step after the next two, which may be of the next tile
//       run a sixteenth of the last tile's epilogue
//     round the sums, and hold them in half as many registers
//
// So the tensor cores wait for no epilogue, though the tile is too large for two blocks to share a multiprocessor.

namespace fusile::gpu {

/// Whether the kernel can be lowered that way, with these knobs.
bool can_persist(const Tiling& tiling, const Assumptions& assumptions, const GpuInfo& gpu);

Lowered lower_persistent(const Tiling& tiling, const Assumptions& assumptions, const GpuInfo& gpu);

}  // namespace fusile::gpu
