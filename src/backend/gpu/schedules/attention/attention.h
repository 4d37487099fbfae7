#pragma once

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/launch.h"
#include "kernel/patterns/attention.h"
#include "kernel/schedule/kinds.h"

namespace fusile::gpu {

/// Attention with its scores in registers. A block has some queries of one head, a warp has whole tiles of 16 of those,
/// and all walk the keys together:
///
///     if the mask hides this block of keys from all the queries, go on to the next
///     stage the keys and the values in shared memory
///     scores = queries @ keys
///     weights = exp(score(scores) - the largest so far), and what has been summed is scaled to that
///     sums += weights @ values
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
  int parts;
  bool mma;  ///< where the dtypes allow it

  void each_knob(auto visit) {
    visit("warps", warps);
    visit("tiles", tiles);
    visit("keys", keys);
    visit("depth", depth);
    visit("features", features);
    visit("parts", parts);
    visit("mma", mma);
  }
};

/// Whether the blocks fit the device's shared memory.
bool fits(const Attention& attention, const FlashAttention& how, const GpuInfo& gpu);

Offer choose_attention(const Bundle& kernel, const GpuInfo& gpu);

Lowered lower_attention(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu);

}  // namespace fusile::gpu
