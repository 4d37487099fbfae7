#pragma once

#include "backend/gpu/schedules/steps.h"

// Rows that do not start on a vector's boundary, or do not end on one. Each row takes the aligned vectors that lie
// wholly inside it, and what is left at its two edges is taken one element at a time. With 4 lanes and rows of 11:
//
//     offset   0    4    8    12   16   20   24   28   32
//     row 0    vvvv vvvv eee
//     row 1                 e vvvv vvvv ee
//     row 2                               ee vvvv vvvv e
//
// Only offsets decide this, never addresses. So it needs aligned buffers, and a result does not depend on where they
// lie.
namespace fusile::gpu {

/// The boundaries that a body's rows are cut at: those of the most bytes.
struct Peeling {
  Expr start;                ///< the offset of a row's first element, in the variables of the kept axes
  double aligned_share = 0;  ///< of the bytes of all accesses that move along the row
  int aligned_accesses = 0;
  int other_accesses = 0;
};
/// With column totals, `start` grows by the same amount from each row to the next.
Peeling find_peeling(const Body& body, const Assumptions& assumptions, int lanes);

/// The most elements that the two edges of a row have together.
int most_edge_elements(const Expr& length, int lanes);

class PeeledRow {
 public:
  /// `exists` is the row's mask. Its start means nothing if that fails, so every position's mask includes it.
  PeeledRow(CodeBuilder& code, const Expr& start, const Expr& length, int lanes, Reg exists);

  /// Either number may lie past those that the row has.
  Position vector(const Expr& number) const;
  Position edge_element(const Expr& number) const;

 private:
  CodeBuilder* code_;
  Expr length_;
  int lanes_;
  Reg exists_;
  Expr head_;          ///< elements before the first vector, in a form whose sum with the start is plainly aligned
  Expr bounded_head_;  ///< the same, in a form that is plainly below `lanes`
  Expr vectors_;
};

}  // namespace fusile::gpu
