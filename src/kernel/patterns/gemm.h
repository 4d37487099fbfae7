#pragma once

#include <array>

#include "kernel/patterns/accesses.h"

namespace fusile {

/// A body that is a matrix product, and then anything on each of its results. In `bmm`, the axes (b, m, n, k) are
///
///     outer {b},  the factors' own axes {m} and {n},  depth {k}
struct Gemm {
  struct Operand {
    Access load;
    /// The axes that only this factor varies along, as far as they act as one. There are none in a single row.
    std::vector<int> axes;
    bool runs_along_depth;  ///< in memory
  };

  TermId sum;
  std::array<Operand, 2> operands;
  std::vector<int> depth;
  std::vector<int> outer;

  /// Whether each element of both factors is used more than once.
  bool reuses_both() const { return !operands[0].axes.empty() && !operands[1].axes.empty(); }
  /// The factor along whose axes the first store is consecutive, or else the second.
  int inner_operand(const Body& body) const;
};

/// Whether one of the body's reductions is a matrix product.
bool has_dot(const Body& body);

/// Nothing if the body has no matrix product, or does anything else along its depth.
std::optional<Gemm> find_gemm(const Body& body);

}  // namespace fusile
