#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/schedules/lowering.h"
#include "kernel/patterns/gemv.h"
#include "kernel/schedule/kinds.h"

namespace fusile::cpu {

/// A few rows times weights that are read once, as they lie. A task takes a block of features. For each chunk of the
/// depth, it computes the activations into a buffer, in the order that it will need them, and then sweeps the weights
/// with a tile of sums in registers:
///
///     x[8, 4096] @ w[1024, 4096].T      4 features by 4 rows, each a vector along the depth, added up at the end
///     x[8, 4096] @ w[4096, 1024]        4 vectors of features by 4 rows, for 16 steps of the depth at a time
///
/// In a bundle the knobs are the first family's. The others choose their own, but for `grain`.
struct GemvKnobs {
  static constexpr std::string_view kind = "gemv";

  int lanes;
  /// A tile has so many features, or vectors of them, and rows.
  int width;
  int height;
  int64_t features;  ///< of a task, which are rounded up to whole tiles and vectors
  int64_t chunk;     ///< about so much of the depth
  int prefetch;      ///< the bytes ahead, or 0. Across the features, any other value fetches the next steps.
  int64_t grain;

  void each_knob(auto visit) {
    visit("lanes", lanes);
    visit("width", width);
    visit("height", height);
    visit("features", features);
    visit("chunk", chunk);
    visit("prefetch", prefetch);
    visit("grain", grain);
  }
};

GemvKnobs gemv_knobs(const Gemv& gemv, const CpuInfo& cpu);

Offer choose_gemv(const Bundle& kernel, const CpuInfo& cpu);

Lowered lower_gemv(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu);

}  // namespace fusile::cpu
