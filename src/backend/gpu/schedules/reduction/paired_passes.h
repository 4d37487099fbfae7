#pragma once

#include <optional>
#include <vector>

#include "kernel/code/emitter.h"
#include "kernel/patterns/stages.h"

namespace fusile::gpu {

/// Two passes over a row that one walk can make. The second one's totals depend on the first one's result only through
/// a *reference*, and totals that were made with one reference can be converted to another:
///
///                   first pass    reference    second pass                   from reference a to b
///     Exponentials  max x         the same     s = sum exp(x - a)            s * exp(a - b)
///     Position      min x         the same     p = first i with x[i] == a    p if a == b, or else none
///     Spread        sum x         the mean     e = sum (x - a)               e + n * (a - b)
///                                              q = sum (x - a)^2             q + (a - b) * (e + the new e)
///
/// So any part of a row, be it a thread's so far or a block's, uses the reference of that part alone.
struct PairedPasses {
  enum class Kind : uint8_t { Exponentials, Position, Spread };

  Kind kind;
  TermId first;
  TermId reference;
  std::vector<TermId> seconds;
  /// The exponential, if it may be approximate. In a sum beside exp(0), it may then flush subnormals too.
  TermId rough_power = kNoTerm;

  /// What is known of a part of a row.
  struct Part {
    Reg first;
    std::vector<Reg> seconds;
    Reg count = kNoReg;  ///< of its elements, as a float, if `counts`
  };

  bool counts() const { return kind == Kind::Spread; }
  Reg reference_of(CodeBuilder& code, const Part& part) const;
  /// Has a point's terms use that reference.
  void refer(const Body& body, CodeBuilder& code, Emitter& point, Reg to) const;
  /// The part's second totals, as if `to` had been the reference all along.
  std::vector<Reg> converted(CodeBuilder& code, const Part& part, Reg to) const;
};

std::optional<PairedPasses> find_paired_passes(const Body& body, const Stage& first, const Stage& second);

}  // namespace fusile::gpu
