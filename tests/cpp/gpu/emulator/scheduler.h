#pragma once

#include <cstddef>

#include "gpu/emulator/thread.h"

namespace fusile::gpu {

struct Grid {
  unsigned blocks;
  unsigned threads;
  unsigned cluster;  ///< blocks in each
  size_t dynamic_shared_bytes;
};

/// Runs a grid, one cluster after another. Each block and each warp runs as far ahead of the others as barriers let it,
/// so a missing barrier shows as a wrong result. Throws IndexError if the kernel asserts.
void run_grid(EmulatedEntry* entry, const Grid& grid, void** arguments);

}  // namespace fusile::gpu
