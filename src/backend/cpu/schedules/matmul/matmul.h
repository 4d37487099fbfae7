#pragma once

#include "backend/cpu/schedules/lowering.h"
#include "kernel/patterns/gemm.h"

namespace fusile::cpu {

/// A matrix product in tiles of registers. One factor gives a tile its *rows*, and is read a scalar at a time from
/// where it lies. The other gives the *columns*, and is first packed into panels of vectors. Where both run along the
/// depth, as in a linear layer, the smaller one is packed, so weights are read once and never copied:
///
///     x[128, 768] @ w[3072, 768].T      rows from w, columns from x, results transposed on their way out
///     x[128, 768] @ w[768, 3072]        rows from x, columns from w, packed a block at a time by the task
///
/// A task sums a block of rows by columns over the whole depth, and then computes the rest of the body on it. The order
/// of each sum depends on `depth` alone.
struct Matmul {
  static constexpr std::string_view kKind = "matmul";

  int64_t packed;  ///< which factor
  /// A tile is `height` rows of so many vectors.
  int64_t lanes;
  int64_t vectors;
  int64_t height;
  /// A block, which is rounded up to whole tiles and vectors.
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t shared;    ///< 1 if a first launch packs for all tasks, and 0 if each packs for itself
  int64_t prefetch;  ///< 1 if a block's tiles fetch the next block
  int64_t grain;

  static Matmul from(const Schedule& schedule);
  Schedule schedule() const;
};

Matmul choose_matmul(const Body& body, const Gemm& gemm, int lanes);
/// The same, with the factor to pack given.
Matmul choose_matmul(const Body& body, const Gemm& gemm, int lanes, int packed);
std::vector<Schedule> alternative_matmuls();

Lowered lower_matmul(const Body& body, const Assumptions& assumptions, const Matmul& how);

}  // namespace fusile::cpu
