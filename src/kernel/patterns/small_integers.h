#pragma once

#include "kernel/body/body.h"

// Quantised weights are small integers at first, which makes some shortcuts exact.

namespace fusile {

/// Turns operations on small constants, such as the test of a shift's count, into constants.
void fold_integers(Body& body);

/// Has each widening of a 16-bit float skip the rounding to it, where that is proven to change nothing.
void skip_exact_roundings(Body& body);

/// A term of so few values that whatever follows from it can be computed for them all, and then looked up.
struct SmallCode {
  static constexpr int kValues = 16;

  TermId term;
  Range range;
};

/// A code through which alone `result` varies along `axis`, if looking the result up would save work.
std::optional<SmallCode> find_small_code(const Body& body, TermId result, int axis, int steps_of_lookup);

}  // namespace fusile
