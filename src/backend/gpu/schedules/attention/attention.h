#pragma once

#include "backend/gpu/launch.h"
#include "backend/gpu/schedules/tiles/warp_product.h"
#include "kernel/patterns/attention.h"
#include "kernel/schedule/kinds.h"

namespace fusile::gpu {

/// Attention with its scores in registers. A block has some queries of one head, a warp has whole tiles of 16 of those,
/// and all walk the keys together:
///
///     find out which of the next 32 blocks of keys the mask hides from all the queries, and which from none
///     for each that is not hidden:
///       start to copy the keys and the values of a later one to shared memory
///       scores = queries @ keys
///       weights = exp(score(scores) - the largest so far), and what has been summed is scaled to that
///       sums += weights @ values
///
/// The rest is as on the CPU: plain weights, starting again for a query that sees no key, and parts.
struct FlashAttention {
  static constexpr std::string_view kind = "attention";

  int warps;
  int tiles;  ///< of queries, for a warp
  /// A block, in multiples of 32.
  int keys;
  int depth;
  int features;
  int stages;  ///< how many blocks of keys are in shared memory or on their way: two or more
  int parts;
  Atom atom;                 ///< where the dtypes allow it
  int resident = 0;          ///< so many blocks must fit the registers of a multiprocessor
  bool has_cluster = false;  ///< the parts are one, so the first can combine them in the same launch

  void each_knob(auto visit) {
    visit("warps", warps);
    visit("tiles", tiles);
    visit("keys", keys);
    visit("depth", depth);
    visit("features", features);
    visit("stages", stages);
    visit("parts", parts);
    visit("atom", atom);
    visit("resident", resident);
    visit("cluster", has_cluster);
  }

  int threads() const { return warps * kWarpThreads; }
  int queries() const { return warps * tiles * kTileRows; }
};

/// How many queries a thread has. Of a few, none is in the lower half of a tile.
int rows_of_thread(const Attention& attention, const FlashAttention& how);

/// Whether the device can run it.
bool fits(const Attention& attention, const FlashAttention& how, const GpuInfo& gpu);

Offer choose_attention(const Bundle& kernel, const GpuInfo& gpu);
void vary_attention(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);

Lowered lower_attention(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu);

}  // namespace fusile::gpu
