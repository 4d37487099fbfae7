#pragma once

#include <span>
#include <vector>

#include "bufferize/partial_updates.h"
#include "bufferize/placer.h"

namespace fusile {

/// Puts Cats together in memory, with each piece made right in its slice.
class Assembler {
 public:
  /// `uses` counts the live users of each value. A Cat that is one of the `edits` is left alone.
  Assembler(Placer& placer, std::span<const int> uses, const PartialUpdates& edits);

  /// Whether the value is a Cat that `assemble` should place. Any other is computed where it is read.
  bool assembles(ValueId value) const { return is_assembled_[value] && !is_nested_[value]; }
  Place assemble(ValueId cat);

 private:
  /// The value under a piece, if nothing but that piece uses it.
  std::optional<ValueId> sole_source(ValueId piece) const;
  bool nests(ValueId piece) const;
  bool has_wide_pieces(const Node& cat) const;
  bool redirect_result(ValueId piece, const Place& slice);

  Placer& placer_;
  const Graph& graph_;
  std::span<const int> uses_;
  std::vector<bool> is_plain_cat_;  ///< neither an edit nor a pad
  std::vector<bool> is_assembled_;
  std::vector<bool> is_nested_;  ///< in a Cat that is assembled
};

}  // namespace fusile
