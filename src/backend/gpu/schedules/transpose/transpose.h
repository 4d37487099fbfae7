#pragma once

#include <vector>

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/launch.h"
#include "kernel/schedule/tiles.h"

// A block for each tile. Its threads walk the tile once for each phase, and hand values over in shared memory.
// The knobs are the tile's lengths, `threads`, and the `lanes_0` and `lanes_1` of each side, which divide its points.
namespace fusile::gpu {

/// The most that may cross one tile. Gaps may add a quarter.
constexpr int64_t kMaxTileBytes = kMaxSharedBytes * 3 / 4;
/// The block of a tile that is large enough for it.
constexpr int kTiledThreads = 256;

/// The tiled schedule that should be fastest, or why the plain one is as good.
std::variant<Schedule, Refusal> choose_transpose(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu,
                                                 const Transposition& transposition);

std::vector<Schedule> alternative_transposes(const Body& body);

Lowered lower_transpose(const Body& body, const Assumptions& assumptions, const Schedule& schedule);

}  // namespace fusile::gpu
