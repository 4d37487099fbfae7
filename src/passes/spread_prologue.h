#pragma once

#include <map>

#include "graph/rewrite.h"

namespace fusile {

/// Moves the work before a GEMV, such as a norm, into the product's domain, where it fuses as a softmax's passes do:
///
///     x[m, k] * rsqrt(sum over k of x[m, k]**2)     becomes the same over [m, n, k], with a sum for each m and n
///
/// The schedule sees that nothing varies along n, and does the work once for each task. Every product gets a copy of
/// its own, so none waits for another. Equal copies become one again if their products share a kernel.
class PrologueSpreader {
 public:
  /// `is_gemv` tells the Dots that will be GEMVs.
  PrologueSpreader(const Graph& graph, const std::vector<bool>& is_gemv);

  /// The old graph's `activations` at `map`, over a domain of `sizes` whose last dimension is the depth.
  ValueId spread(Rewriter& out, ValueId activations, const Expr& rows, const Shape& sizes, const Shape& map);

 private:
  bool is_worth_spreading(ValueId activations) const;
  ValueId copy(Rewriter& out, ValueId value, const Shape& sizes, const Shape& map);

  const Graph& graph_;
  /// By value: whether it is a step that nothing needs but one tensor of activations, which only GEMVs read.
  std::vector<bool> is_prologue_;
  std::map<std::string, ValueId> copies_;
};

}  // namespace fusile
