#pragma once

#include "kernel/body/body.h"

namespace fusile {

/// The extremes of a load that varies along both the rows and the columns, but slowly, as `table[row / 128, column /
/// 128]` does. A schedule supplies them after the others, from one point in each cell that the block touches.
struct Lookup {
  struct Walk {
    int axis;
    int64_t step;  ///< the length of a cell
    TermId first;  ///< the least cell's number, among the proof's extremes
    TermId last;
  };
  TermId load;
  std::vector<Walk> walks = {};
  /// Reduce terms of int64.
  std::vector<TermId> extremes = {};
};

/// Terms that tell from a few extremes that a condition holds throughout a block of rows by columns. For
///
///     column > row or document[row] != document[column]
///
/// the extremes are those of `row`, `column` and the two loads. So it takes time in proportion to the block's edges.
struct Proof {
  /// A scalar bool, if there is any hope. It may be false although the condition holds.
  TermId holds = kNoTerm;
  /// The same for the second condition.
  TermId other_holds = kNoTerm;
  /// Reduce terms of int64, which a schedule supplies. Each operand varies along the rows or the columns, never both.
  std::vector<TermId> extremes = {};
  std::vector<Lookup> lookups = {};
  /// Whether it follows every step of the condition. It cannot follow a float or another load that varies along both.
  bool is_sharp = true;
};

/// Adds the terms, by interval arithmetic. The extremes also compute the `checks`, which are terms that may fault.
/// The `other` condition is optional.
Proof prove_for_block(Body& body, TermId condition, TermId other, std::span<const TermId> checks, AxisSet rows,
                      AxisSet columns);

}  // namespace fusile
