#pragma once

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/launch.h"
#include "kernel/patterns/gemv.h"
#include "kernel/schedule/kinds.h"

namespace fusile::gpu {

/// A few rows times weights that are read once, as they lie. A warp's threads stand in 8 groups of 4, as in `ins::Mma`:
/// the groups take different features, and the threads of a group consecutive pieces of the depth. Which piece is which
/// does not matter to a sum, so both factors go from memory to the tensor cores with no exchange between threads. For
/// x[8, 4096] @ w[1024, 4096].T in bfloat16, a *unit* of thread t is
///
///     16 bytes at k = 8*(t%4) + 32*unit     of the features t/4 and t/4 + 8, and of the row t/4
///
/// which makes two products. The warps that share the depth add their sums in shared memory. Activations that take
/// work, such as a norm's results, are *staged*: computed once for the block, in the order that its threads will read
/// them.
///
/// In a bundle the knobs are the first family's. The others share its blocks and `staged`, and choose a warp's own.
struct GemvKnobs {
  static constexpr std::string_view kind = "gemv";

  int lanes;   ///< of a load of the weight
  int unroll;  ///< the units that are loaded at once
  int split;   ///< the warps that share the depth
  int teams;   ///< how many times a block has that, each for other features
  int tiles;   ///< of 16 features, for a warp; across the features, `lanes` decides that
  int rows;    ///< of a block
  bool mma;    ///< where the dtypes allow it; otherwise each thread multiplies by all rows, with FMA
  bool early;  ///< the kernel is launched while the one before it runs, and waits for that
  int table_words;
  int resident = 1;     ///< the blocks that a multiprocessor must have registers for
  bool staged = false;  ///< a block computes the activations once, into shared memory, if they fit

  void each_knob(auto visit) {
    visit("lanes", lanes);
    visit("unroll", unroll);
    visit("split", split);
    visit("teams", teams);
    visit("tiles", tiles);
    visit("rows", rows);
    visit("mma", mma);
    visit("early", early);
    visit("table_words", table_words);
    visit("resident", resident);
    visit("staged", staged);
  }
};

/// For a further family of a bundle.
GemvKnobs gemv_knobs_beside(const GemvKnobs& first, const Gemv& gemv, const GpuInfo& gpu);

Offer choose_gemv(const Bundle& kernel, const GpuInfo& gpu);

Lowered lower_gemv(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu);

}  // namespace fusile::gpu
