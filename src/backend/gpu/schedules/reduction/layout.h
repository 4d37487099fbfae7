#pragma once

#include <map>

#include "backend/gpu/schedules/reduction/paired_passes.h"
#include "backend/gpu/schedules/reduction/reduction.h"
#include "kernel/patterns/axis_order.h"
#include "kernel/patterns/stages.h"

namespace fusile::gpu {

/// Whether the body can be lowered that way, whatever the device.
bool suits(const Body& body, const Reduction& how);

/// One walk along a row. With `pair`, it makes the pass after `stage` too.
struct RowWalk {
  Stage stage;
  std::optional<PairedPasses> pair = {};
  /// It starts where the last walk ended, since that part of the row is still in the cache.
  bool goes_back = false;
};

/// What all launches of a reduction agree on.
struct ReductionLayout {
  ReductionLayout(const Body& body, const Reduction& how);

  AxisOrder order;
  int lanes_across;
  int lanes_along;
  Expr row_vectors;
  Expr steps;  ///< in a row; a peeled one may have one less
  Expr parts;  ///< blocks that share a row through scratch memory
  bool in_registers;
  int edge_steps;           ///< that each thread takes on a peeled row
  int64_t stash_slots = 0;  ///< vectors of each kept term that a thread has room for
  Stages stages;
  std::vector<RowWalk> walks;
  TermId last_reduction = kNoTerm;
  /// The buffer of each reduction's partial results, as [part][row]. A pair's counts go by its reference.
  std::map<TermId, int> partials;
  std::vector<DType> scratch;
};

/// No less than the shared memory that a block needs, for lanes that lie along the row.
int64_t shared_bytes(const Body& body, const Reduction& how);

}  // namespace fusile::gpu
