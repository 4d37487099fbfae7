#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernel/body/body.h"

namespace fusile {

/// Independent kernels, its members, that run as one launch. Its arguments are theirs, family by family.
struct Bundle {
  static constexpr std::string_view kKind = "horizontal";

  /// Members that share one piece of code, and differ only in their buffers and sizes.
  struct Family {
    Body body;
    int members = 1;
  };
  std::vector<Family> families;
  /// The members fill neighbouring columns of the same rows, and so had better advance down those rows together.
  bool interleaved = false;
};

/// Equal for bundles that compile to the same kernel.
std::string to_text(const Bundle& bundle);

/// A body, taken apart into its numbers and the rest. Copies of [100, 8] out of rows of 30, and of [100, 20] out of
/// rows of 50, both have the pattern
///
///     a0 < n0,  a1 < n1,  b1[n2*a0 + a1 + n3] = b0[n4*a0 + a1 + n5]
struct Pattern {
  Body body;        ///< over coalesced axes
  std::string key;  ///< equal for bodies that differ only in their numbers
  Shape numbers;    ///< extents, strides, offsets, bounds of indices, and the bits of constants
  Expr index_bound;
};

/// Nothing if an index is not linear in the axes.
std::optional<Pattern> pattern_of(const Body& body);

/// One body for all members of a pattern, and the sizes that each must pass to it.
struct Generalised {
  Body body;
  std::vector<Shape> sizes;
};

/// `members` are a pattern's numbers for each member, with its index bound last, in the symbols of the program. A
/// number that is the same constant in all stays one, and numbers that are equal in each member share a size.
Generalised generalise(const Pattern& pattern, std::span<const Shape> members);

}  // namespace fusile
