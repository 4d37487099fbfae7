#pragma once

#include <string_view>

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/launch.h"
#include "kernel/schedule/knobs.h"
#include "kernel/target.h"

namespace fusile::gpu {

/// A team of threads walks each row once for each stage, taking `team * unroll` steps at a time. If that covers the
/// row, what later stages need stays in registers. If not, some pairs of stages share a walk: see paired_passes.h.
///
///     softmax of [65536, 512]       lanes 8, team 32, teams 4, unroll 2      a warp holds a row
///     norm of [16384, 8192]         lanes 8, team 256, teams 1, unroll 4     a block holds a row
///     sum(0) of [65536, 1024]       across, lanes 8, team 32, teams 8, split 64
///     norm of [32768, 4099]         peel, lanes 8, team 128, unroll 4        vectors between a row's ragged edges
///     softmax of [2048, 65536]      lanes 8, team 256, unroll 4, cluster 8   eight blocks hold a row
///     softmax of [2048, 65536]      stash, lanes 8, team 1024, unroll 4      shared memory holds a row
///
/// With `split`, several blocks share a row. Each walk is then a launch of its own that leaves one partial result for
/// each block in scratch memory, and later launches combine those in a fixed order.
struct Reduction {
  static constexpr std::string_view kind = "reduction";

  /// Whether lanes and neighbouring threads lie across rows, which suits a kept axis that is innermost in memory.
  /// Otherwise they lie along the row.
  bool across;
  int lanes;  ///< a power of two; without `peel`, it divides the number of rows (if `across`) or their length
  int team;   ///< a power of two; 1 if no axis is reduced
  int teams;  ///< in a block, a power of two; 1 if no axis is kept
  int unroll;
  int split;  ///< at most this many blocks for a row
  /// With column totals: how many blocks share the rows, each team with totals of its own. It needs rows without
  /// `split`.
  int blocks = 1;

  // The rest need lanes that lie along the row.

  /// Whether each row's vectors start where memory is aligned: see peeling.h. With column totals, `lanes` must divide
  /// `blocks * teams`, so that all rows of a team are cut alike.
  bool peel = false;
  /// How many blocks share each row within one launch, instead of `split`. `blocks` then counts clusters.
  int cluster = 1;
  /// Whether a row that is too long for registers waits in shared memory between stages. It excludes `split`.
  bool stash = false;

  void each_knob(auto visit) {
    visit("across", across);
    visit("lanes", lanes);
    visit("team", team);
    visit("teams", teams);
    visit("unroll", unroll);
    visit("split", split);
    visit("blocks", blocks);
    visit("peel", peel);
    visit("cluster", cluster);
    visit("stash", stash);
  }
};

/// Whether the body can be lowered that way, and the device can run the result.
bool is_legal(const Body& body, const Reduction& how, const GpuInfo& gpu);

Lowered lower(const Body& body, const Assumptions& assumptions, const Reduction& how);

}  // namespace fusile::gpu
