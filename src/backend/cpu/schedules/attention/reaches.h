#pragma once

#include "backend/cpu/schedules/attention/blocks.h"

namespace fusile::cpu {

/// The keys of a block, from the first that a strip of queries sees to the last, in whole granules.
struct Reach {
  Expr first;
  Expr count;
};

/// Finds what the mask leaves of each block of keys for a task's queries: by proof if it can, and else by testing keys
/// from both ends of the block inwards.
class Reaches {
 public:
  Reaches(CodeBuilder& code, const Blocks& blocks, const Emitter& outer, const Span& queries);

  /// Gives how many of the block's keys, at most, lie before the end of what any strip sees. Where the scalar
  /// `sees_all` holds, all see all of it.
  Expr find(const Span& keys, Reg sees_all);
  /// In the block that was last given to `find`.
  Reach of(const Expr& strip) const;
  /// Whether any key has been left out so far.
  Reg has_skipped() const { return code_.read(has_skipped_); }

 private:
  void find_in_strip(const Expr& strip, const Span& keys, Reg sees_all, Reg end);
  /// One more than the step at which the strip first sees a granule, or else zero. `given` stands, unless it is zero.
  Reg search(const Expr& strip, const Span& keys, bool is_from_end, Reg given);
  Reg sees_any(const Expr& query, const Expr& first_key);

  CodeBuilder& code_;
  const Blocks& blocks_;
  const Mask& mask_;
  const Emitter& outer_;
  const Span& queries_;
  Emitter with_extremes_;  ///< of the queries
  const int ends_;         ///< a local buffer, with the first granule and the count for each strip
  const Reg has_skipped_;
};

}  // namespace fusile::cpu
