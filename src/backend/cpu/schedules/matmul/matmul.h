#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/schedules/lowering.h"
#include "kernel/patterns/gemm.h"
#include "kernel/schedule/kinds.h"

namespace fusile::cpu {

/// A matrix product or a convolution in tiles of registers. One factor gives a tile its *rows*, a scalar at a time. The
/// other gives the *columns*, from panels of vectors. Where both run along the depth, as in a linear layer, the smaller
/// one gives the columns, so weights are read once and never copied:
///
///     x[128, 768] @ w[3072, 768].T      rows from w as it lies, columns from x, results transposed on their way out
///     x[128, 768] @ w[768, 3072]        rows from x, columns from w, packed a block at a time by the task
///     a frozen 3x3 convolution          rows from the image, packed a strip at a time with their padding, and columns
///                                       from filters that are in panels already
///
/// A task sums a block of rows by columns over the whole depth, and then computes the rest of the body on it. The order
/// of each sum depends on `depth` alone. See blocking.h, packing.h, micro_kernel.h and epilogue.h.
struct Matmul {
  static constexpr std::string_view kind = "matmul";
  /// What packs the columns: each task for itself, a first launch for all tasks, or nothing.
  static constexpr int64_t kPackedByTask = 0;
  static constexpr int64_t kPackedOnce = 1;
  static constexpr int64_t kInPlace = 2;

  int64_t packed;  ///< which factor
  /// A tile is `height` rows of so many vectors.
  int64_t lanes;
  int64_t vectors;
  int64_t height;
  /// A block, which is rounded up to whole tiles. Its depth is in words.
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t shared;    ///< one of the three above
  int64_t prefetch;  ///< 1 if a block's tiles fetch the next block
  int64_t grain;
  int64_t atom = 0;  ///< in kAtoms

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
    visit("atom", atom);
  }
};

/// Whether the kernel is a product that uses each element of both operands more than once.
bool is_matmul(const Bundle& kernel);

/// Whether the atom's words can hold the factors.
bool suits(const Atom& atom, const Gemm& gemm);

Offer choose_matmul(const Bundle& kernel, const CpuInfo& cpu);

/// The same, with the atom's number and the operand to pack given.
Matmul matmul_with(const Gemm& gemm, const CpuInfo& cpu, int64_t number, int packed);

Lowered lower_matmul(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu);

}  // namespace fusile::cpu
