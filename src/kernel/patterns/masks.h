#pragma once

#include <map>

#include "kernel/patterns/intervals.h"

namespace fusile {

/// Where attention need not multiply a query with a key. It is derived from the terms of the scores, so a mask need not
/// be written as one.
struct Mask {
  /// A mask puts a score at or below the first. Beside a score as high as the second, the weight of that one is zero.
  static constexpr double kMasked = -5000;
  static constexpr double kUnmasked = -4000;

  /// A bool that needs no product, if there is one. Where it holds, a softmax's score is at most kMasked, and a plain
  /// weight is zero, unless a product is NaN or huge.
  TermId holds = kNoTerm;
  /// The bools that choose between a score and its mask, each with the value that chooses the score.
  std::map<TermId, bool> conditions = {};
  /// That it holds for a whole block of queries and keys, and that all the conditions choose the score there.
  Proof for_block = {};
};

/// Adds the mask's terms to the body: for the `score` of a softmax, or else for all of the plain `weights`.
Mask find_mask(Body& body, TermId score, std::span<const TermId> weights, AxisSet queries, AxisSet features);

}  // namespace fusile
