#pragma once

#include <cstdint>

#include "kernel/patterns/axis_order.h"
#include "kernel/schedule/knobs.h"
#include "kernel/target.h"

namespace fusile::cpu {

/// The numbers of a CPU schedule. Any positive counts are legal for any body, provided that `lanes` and `unroll` are
/// powers of two and `columns` is a multiple of their product.
struct Knobs {
  int64_t lanes = 1;
  /// How many of the innermost axes are flattened into the lines that vectors run along.
  int64_t inner_axes = 1;
  /// A tile is this many lines of this many points. It is a task of a pointwise kernel, and a block of a long sum.
  int64_t rows = 1;
  int64_t columns = 1;
  /// Vectors per trip of the innermost loop. Each has accumulators of its own.
  int64_t unroll = 1;
  /// The least number of points that is worth a thread.
  int64_t grain = 1;
  /// 1 if stores bypass the caches where they can.
  int64_t stream = 0;
  /// How many points ahead along a line large inputs are prefetched. 0 for none. Column sums ignore it.
  int64_t prefetch = 0;
  /// 1 if a tile prefetches rows below it: in column sums, and where other work comes between two pointwise tiles.
  int64_t prefetch_below = 0;

  /// Reductions: 1 if vectors run along kept axes (column sums), 0 if along reduced axes (rows).
  int64_t across = 0;
  /// Reductions: into how many tasks the reduced axes are cut. More than one takes several launches.
  int64_t split = 1;
  /// Reductions of rows: the most bytes that may keep values from one pass for the next.
  int64_t keep_bytes = 0;
  /// Reductions of rows: the pass, counted from 1, that fetches the next row while it works on this one. 0 for none.
  int64_t prefetch_pass = 0;
  /// Reductions of rows: 1 if a softmax's maximum and sum share a pass. Splits ignore it.
  int64_t online = 0;
  /// Column totals: the tasks among which the rows are shared. They need rows without splits.
  int64_t parts = 1;

  std::string_view kind = {};  ///< which follows from the body

  void each_knob(auto visit) {
    visit("lanes", lanes);
    visit("inner_axes", inner_axes);
    visit("rows", rows);
    visit("columns", columns);
    visit("unroll", unroll);
    visit("grain", grain);
    visit("stream", stream);
    visit("prefetch", prefetch);
    visit("prefetch_below", prefetch_below);
    if (kind != "reduction") return;
    visit("across", across);
    visit("split", split);
    visit("keep_bytes", keep_bytes);
    visit("prefetch_pass", prefetch_pass);
    visit("online", online);
    visit("parts", parts);
  }
};

Schedule to_schedule(Knobs knobs, const Body& body);
/// Throws Error if the schedule is not legal for the body.
Knobs to_knobs(const Schedule& schedule, const Body& body);

}  // namespace fusile::cpu
