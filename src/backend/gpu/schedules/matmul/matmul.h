#pragma once

#include "backend/gpu/launch.h"
#include "backend/gpu/schedules/tiles/warp_product.h"
#include "kernel/schedule/kinds.h"

namespace fusile::gpu {

/// A tiled GEMM. A block of threads has some rows, and walks one or more tiles of columns. For [4096, 192] times
/// [192, 512], with tiles of 128 by 128 and a depth of 64, each of 32 * 4 blocks does this:
///
///     start to copy steps 0 and 1 of both factors to shared memory
///     for each of the 3 steps:
///       wait for its copies, start to multiply, and meanwhile start to copy the step after the next
///     run the rest of the body on the sums, in registers
///
/// The copies run on from one tile into the next. Several blocks share a multiprocessor, so that one multiplies while
/// another runs its epilogue. A convolution's depth counts its taps and channels, and a copy of padding gives zeros.
struct TiledMatmul {
  static constexpr std::string_view kind = "matmul";

  int warps;
  int tiles;  ///< of 16 rows, for a warp
  /// In multiples of 32.
  int columns;
  int depth;
  int stages;  ///< how many steps of the depth are in shared memory or on their way: two or more
  int span;    ///< the tiles of columns that a block walks. Where they are totalled, it walks all.
  int band;    ///< so many spans side by side run at about the same time, and share their rows in the cache
  Atom atom;
  int resident = 0;  ///< so many blocks must fit the registers of a multiprocessor
  int pieces = 0;    ///< if not 0, the epilogue runs in so many, during the next tile: see persistent.h

  void each_knob(auto visit) {
    visit("warps", warps);
    visit("tiles", tiles);
    visit("columns", columns);
    visit("depth", depth);
    visit("stages", stages);
    visit("span", span);
    visit("band", band);
    visit("atom", atom);
    visit("resident", resident);
    visit("pieces", pieces);
  }

  bool is_persistent() const { return pieces > 0; }
  int threads() const { return warps * kWarpThreads; }
  int rows() const { return warps * tiles * kTileRows; }
};

bool is_matmul(const Bundle& kernel);

/// Whether the device can run it.
bool fits(const Gemm& gemm, const Assumptions& assumptions, const TiledMatmul& how, const GpuInfo& gpu);

Offer choose_matmul(const Bundle& kernel, const GpuInfo& gpu);
void vary_matmul(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);

Lowered lower_matmul(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu);

}  // namespace fusile::gpu
