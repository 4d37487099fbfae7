#pragma once

#include "kernel/code_builder.h"

namespace fusile::cpu {

/// A stack of matrices in a local buffer, as [count][rows][columns][depth].
struct Matrices {
  int64_t count;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  /// How much of them holds data.
  Expr used_count;
  Expr used_rows;
  Expr used_columns;

  /// The elements that each buffer needs. Whole vectors are moved, so they reach past the last matrix.
  int64_t buffer_elements(int lanes) const;
};

/// Emits the code that writes the matrices in `from` to `to`, as [count][columns][rows][depth], with shuffles between
/// registers of up to `lanes` lanes.
void emit_reorder(CodeBuilder& code, int from, int to, const Matrices& matrices, int lanes);

}  // namespace fusile::cpu
