#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernel/body/body.h"
#include "runtime/variants.h"

namespace fusile {

/// What one kernel is compiled from: independent bodies, its members, that run as one launch. Its arguments are theirs,
/// family by family. Most bundles have a single member.
struct Bundle {
  /// Members that share one piece of code, and differ only in their buffers and sizes.
  struct Family {
    Body body;
    int members = 1;
    /// Once the body is specialised: what holds for all members.
    Assumptions assumptions = {};
  };

  std::vector<Family> families;
  /// The members fill neighbouring columns of the same rows, and so had better advance down those rows together.
  bool interleaved = false;

  bool is_single() const { return families.size() == 1 && families[0].members == 1; }
  /// These two are the first family's.
  const Body& body() const { return families[0].body; }
  const Assumptions& assumptions() const { return families[0].assumptions; }
};

/// Roughly, since only the largest member of each family is known.
double hinted_points(const Bundle& bundle);

/// The body with the assumptions about its sizes built in, and `hints` as their hints: size i becomes `divisor * s_i`,
/// with s_i in the matching range. So a schedule asks the simplifier, and treats static and symbolic sizes alike. The
/// kernel's size argument i is then s_i, the size over its divisor.
Body specialise(const Body& body, const Assumptions& assumptions, std::span<const int64_t> hints);

/// Equal for bundles that compile to the same kernel. The ids in users' tuning files depend on it.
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
