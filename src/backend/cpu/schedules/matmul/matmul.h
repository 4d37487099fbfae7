#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/schedules/lowering.h"
#include "kernel/patterns/gemm.h"
#include "kernel/schedule/kinds.h"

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
  static constexpr std::string_view kind = "matmul";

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

  void each_knob(auto visit) {
    visit("packed", packed);
    visit("lanes", lanes);
    visit("vectors", vectors);
    visit("height", height);
    visit("rows", rows);
    visit("columns", columns);
    visit("depth", depth);
    visit("shared", shared);
    visit("prefetch", prefetch);
    visit("grain", grain);
  }
};

/// Whether the kernel is a product that uses each element of both operands more than once.
bool is_matmul(const Bundle& kernel);

Offer choose_matmul(const Bundle& kernel, const CpuInfo& cpu);

/// The same, with the operand to pack given.
Matmul matmul_packing(const Body& body, const CpuInfo& cpu, int packed);

Lowered lower_matmul(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu);

}  // namespace fusile::cpu
