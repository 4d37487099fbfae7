#pragma once

#include <vector>

#include "cuda/gpu.h"
#include "cuda/launch.h"
#include "kernel/tiles.h"

// A block for each tile. Its threads walk the tile once for each phase, and hand values over in shared memory.
// The knobs are the tile's lengths, `threads`, and the `lanes_0` and `lanes_1` of each side, which divide its points.
namespace fusile::cuda {

/// The most that may cross one tile. Gaps may add a quarter.
constexpr int64_t kMaxTileBytes = kMaxSharedBytes * 3 / 4;
/// The block of a tile that is large enough for it.
constexpr int kTiledThreads = 256;

/// The tiled schedule that should be fastest, or why the plain one is as good.
std::variant<Schedule, Refusal> choose_transpose(const Body& body, const Facts& facts, const Gpu& gpu,
                                                 const Transposition& transposition);

std::vector<Schedule> alternative_transposes(const Body& body);

Launches lower_transpose(const Body& body, const Facts& facts, const Schedule& schedule);

}  // namespace fusile::cuda
