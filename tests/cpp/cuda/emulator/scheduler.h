#pragma once

#include "cuda/emulator/thread.h"

namespace fusile::cuda {

/// Runs a grid, one block after another. Each warp runs as far ahead of the others as barriers let it, so a missing
/// barrier shows as a wrong result. Throws IndexError if the kernel asserts.
void run_grid(EmulatedEntry* entry, unsigned blocks, unsigned threads, void** arguments);

}  // namespace fusile::cuda
