#pragma once

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/launch.h"
#include "kernel/schedule/tiles.h"

namespace fusile::gpu {

/// A block for each tile. Its threads walk the tile once for each phase, and hand values over in shared memory.
struct Transpose {
  static constexpr std::string_view kind = "transpose";

  Tiles::Lengths tile;
  int threads;
  std::array<int, 2> lanes;  ///< by side; they divide the tile's points

  void each_knob(auto visit) {
    Tiles::each_knob(tile, visit);
    visit("threads", threads);
    visit("lanes_0", lanes[0]);
    visit("lanes_1", lanes[1]);
  }
};

/// The most that may cross one tile. Gaps may add a quarter.
constexpr int64_t kMaxTileBytes = kMaxSharedBytes * 3 / 4;
/// The block of a tile that is large enough for it.
constexpr int kTiledThreads = 256;

/// The tiled schedule that should be fastest, or why the plain one is as good.
Offer offer_transpose(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu);
inline Offer choose_transpose(const Bundle& kernel, const GpuInfo& gpu) {
  return offer_transpose(kernel.body(), kernel.assumptions(), gpu);
}

Lowered lower(const Body& body, const Assumptions& assumptions, const Transpose& how);

}  // namespace fusile::gpu
