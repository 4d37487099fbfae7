#pragma once

#include "backend/gpu/schedules/matmul/tiling.h"

namespace fusile::gpu {

/// The rest of a GEMM's body, on the sums in a thread's registers.
class TileEpilogue {
 public:
  /// `outer` stands at the block's entry of the batch.
  TileEpilogue(CodeBuilder& code, const Tiling& tiling, const WarpProduct& product, const Emitter& outer,
               const Expr& first_row, const Expr& quarter);

  /// A thread's points of a tile, as [unit][row].
  using Points = std::vector<std::vector<Emitter>>;
  /// Starts to load as much of what is read for each result as a few registers hold.
  Points start(const Expr& first_column) const;
  /// `sums` has the runs of each factor of the rows.
  void finish(Points points, const std::vector<Runs>& sums) const;
  /// After the last tile.
  void store_totals() const;

 private:
  void add_to_totals(Emitter& run, size_t row) const;

  CodeBuilder& code_;
  const Tiling& tiling_;
  const Body& body_;
  const WarpProduct& product_;
  Expr quarter_;
  std::vector<Emitter> rows_;
  std::vector<bool> is_of_columns_;       ///< by term: whether all rows share it
  std::vector<std::vector<Reg>> totals_;  ///< variables, as [row][store]
};

}  // namespace fusile::gpu
