#pragma once

#include <map>
#include <span>

#include "backend/cpu/schedules/lowering.h"
#include "backend/cpu/schedules/tiling.h"
#include "kernel/patterns/stages.h"

// What the two ways to lower a reduction have in common.
//
// A sum has up to four levels, each in an order that the schedule fixes: the accumulators of a tile, a total of tiles,
// the lanes of a vector, and the splits. Above the first level float32 is summed in float64, so that the error does not
// grow with the length.
//
// Without splits, one launch makes every pass. With them, each pass is a launch that leaves its totals in scratch
// memory, as [split][kept point]; a small launch then combines them into split 0, where later passes read them.
namespace fusile::cpu {

/// The work of one launch.
struct Phase {
  const Body& body;
  const Knobs& knobs;
  const AxisOrder& order;
  Code signature;
  /// The scratch buffer of each reduction. Empty without splits.
  std::map<TermId, int> scratch = {};

  std::vector<TermId> finished = {};  ///< by earlier launches
  std::span<const Stage> passes = {};
  std::span<const int> row_stores = {};
  int64_t splits = 1;

  /// The points that it visits.
  Expr point_count() const;
};

/// Vectors run along reduced axes, and a task is a row or a split of one.
Launch lower_rows(const Phase& phase);
/// Vectors run along kept axes, and a task is a strip of columns or a split of one.
Launch lower_columns(const Phase& phase);

/// How a Reduce term combines.
struct Combiner {
  Combiner(const Body& body, TermId reduction);
  Reg identity(CodeBuilder& code, Type type) const { return code.constant(identity_of(op, type.dtype), type); }
  /// Adds `value`, cast if need be, to a variable. Lanes that the mask excludes stay as they are.
  void accumulate(CodeBuilder& code, Reg variable, Reg value, Reg mask = kNoReg) const;

  ScalarOp op;
  TermId operand;
  DType dtype;
  DType total_dtype;
};

/// Emits a loop over the tiles of one split.
void for_each_tile(CodeBuilder& code, const Tiling& tiling, const Expr& split, int64_t splits,
                   const std::function<void(const Expr&)>& visit);

}  // namespace fusile::cpu
