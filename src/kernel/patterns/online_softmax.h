#pragma once

#include <optional>

#include "kernel/code/emitter.h"
#include "kernel/patterns/stages.h"

namespace fusile {

/// A pass that finds the maximum of `x`, followed by one that only sums `exp(x - shift)`, where the shift is made of
/// that maximum: the heart of softmax and log-sum-exp. One pass can do both, by scaling the sum down whenever the
/// maximum so far grows.
struct OnlineSum {
  TermId x;
  TermId maximum;
  TermId shift;
  TermId sum;

  /// `largest` and `total` are variables, which start at the identities. This takes `value` into the maximum, scales
  /// the total to match, and returns what to subtract from the values that are added to it next.
  static Reg raise(CodeBuilder& code, Reg largest, Reg total, Reg value);
  /// The total as if `shift` had been subtracted all along.
  static Reg rescaled(CodeBuilder& code, Reg largest, Reg total, Reg shift);
};

std::optional<OnlineSum> find_online_sum(const Body& body, const Stage& first, const Stage& second);

}  // namespace fusile
