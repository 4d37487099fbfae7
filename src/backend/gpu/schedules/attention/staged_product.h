#pragma once

#include "backend/gpu/schedules/gemv/layout.h"
#include "kernel/code/emitter.h"
#include "kernel/patterns/gemm.h"

// A warp's threads stand in 8 groups of 4 quarters, as in `ins::Mma`. Neither the order of the depth nor that of the
// columns matters to the tensor cores. So of each *unit* of 32, along either, a quarter has a *run* of 8 consecutive
// elements. Then all loads are 16 bytes wide, and one product's results are the next one's left factor as they lie.

namespace fusile::gpu {

constexpr int kRun = 8;
constexpr int kUnit = kRun * kQuarters;
constexpr int kTileRows = 16;

/// A thread's part of a matrix, as [row][unit]. Of each tile it has two rows, 8 apart.
using Runs = std::vector<std::vector<Reg>>;

/// What the factors are multiplied as: a 16-bit float on the tensor cores, or else float32.
DType element_of(const Gemm& gemm, bool allows_mma);
int64_t staged_bytes(DType element, int columns, int steps);

/// A product whose left factor is in registers, and whose right one is in shared memory, as [column][step].
class StagedProduct {
 public:
  StagedProduct(CodeBuilder& code, const Gemm& gemm, bool allows_mma, const Expr& thread, int columns, int steps);

  /// The term that gives a factor in the dtype that it is multiplied as.
  TermId factor(int side) const { return is_half(element_) ? gemm_.factor(side).narrow : gemm_.factor(side).value; }

  /// All threads take part. What lies past an end is zero.
  void stage(const Emitter& outer, const Expr& first_column, const Expr& first_step) const;
  Runs load_rows(std::span<const Emitter> rows, const Expr& first_step) const;
  Runs add_product(Runs sums, const Runs& rows) const;

 private:
  Reg value_or_zero(Emitter points, int side) const;
  Emitter within(const Emitter& outer, std::span<const int> axes, const Expr& position) const;
  Reg load_run(const Expr& column, const Expr& step) const;
  void add_by_mma(Runs& sums, const Runs& rows, int unit_of_columns) const;
  void add_by_fma(Runs& sums, const Runs& rows, int unit_of_columns) const;

  CodeBuilder& code_;
  const Gemm& gemm_;
  DType element_;
  Expr thread_;
  Expr quarter_;
  int columns_;
  int steps_;
  int pitch_;
  int buffer_;
};

}  // namespace fusile::gpu
