#pragma once

#include "backend/gpu/schedules/matmul/matmul.h"

namespace fusile::gpu {

/// A GEMM as its schedule cuts it.
struct Tiling {
  /// The factors that give the rows, or those that give the columns.
  struct Side {
    std::vector<int> axes;
    std::vector<TermId> factors;  ///< each once
    std::vector<size_t> of_product;
    bool rows_are_steps;  ///< in shared memory, as they are in global memory
    bool slides;
  };

  Tiling(const Gemm& gemm, const TiledMatmul& how);

  const Gemm& gemm;
  TiledMatmul how;
  DType element;
  Side rows;
  /// A thread's results are consecutive along these. Their factors lie side by side, so one product serves all.
  Side columns;
  std::vector<int> depth;

  Expr steps() const { return ceil_div(gemm.count(depth), how.depth); }
  Expr column_tiles() const { return ceil_div(gemm.count(columns.axes), how.columns); }
  /// The tiles of a block.
  Expr span() const { return gemm.totalled ? column_tiles() : min(column_tiles(), how.span); }
  /// Whether one step has all the depth, so that the factors of the rows are copied once.
  bool has_one_step() const { return !how.is_persistent() && known_at_most(gemm.count(depth), how.depth); }
  int all_columns() const { return static_cast<int>(columns.factors.size()) * how.columns; }
  /// Whether the term is a plain load in the epilogue, as of a residual.
  bool loads_for_each_result(const Term& term) const;

  /// Of each factor of the rows, and of all those of the columns.
  SharedFactor::Sizes left_sizes() const;
  SharedFactor::Sizes right_sizes() const;
  int64_t shared_bytes() const { return std::ssize(rows.factors) * left_sizes().bytes() + right_sizes().bytes(); }
  /// That a thread has for its sums.
  int sum_registers() const { return static_cast<int>(rows.factors.size()) * how.tiles * all_columns() / 2; }

 private:
  int slots() const;
};

}  // namespace fusile::gpu
