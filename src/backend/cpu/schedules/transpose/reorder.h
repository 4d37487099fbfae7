#pragma once

#include "kernel/code/builder.h"

namespace fusile::cpu {

/// A stack of matrices, as [count][rows][columns][depth].
struct Matrices {
  int64_t count;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  /// How much of them holds data.
  Expr used_count;
  Expr used_rows;
  Expr used_columns;
  Expr start = 0;  ///< in the buffer that they are written to

  enum class Method : uint8_t {
    Tiny,          ///< vectors run across matrices
    Runs,          ///< there is depth, and each run of it is moved
    Deinterleave,  ///< there are few columns, and vectors run across rows
    Interleave,    ///< there are few rows
    Squares,
  };
  Method method() const;
  /// The elements that each buffer needs. Whole vectors are moved, so they reach past the last matrix.
  int64_t buffer_elements(int lanes) const;
};

/// Gives the elements of a matrix that lie `positions` past the start of `row`. Those that hold no data may be
/// anything.
using MatrixReader = std::function<Reg(const Expr& matrix, const Expr& row, const Expr& positions)>;

/// Emits the code that writes the matrices to the buffer `to`, as [count][columns][rows][depth], with shuffles between
/// registers of up to `lanes` lanes.
void emit_reorder(CodeBuilder& code, const MatrixReader& from, int to, const Matrices& matrices, int lanes);

}  // namespace fusile::cpu
