#pragma once

#include <span>

#include "graph/graph.h"

namespace fusile {

/// The values that are stored for the sake of a blocked product's epilogue.
class EpilogueBounds {
 public:
  explicit EpilogueBounds(const Graph& graph);

  /// Where the results of two products meet, the earlier one's work ends. So a long sum of products is a chain of
  /// epilogues, and does not keep all its terms for the last.
  bool ends_one(ValueId value) const { return ends_[value]; }
  /// `roots` would compute the value otherwise, one for each time.
  bool is_stored_for(ValueId value, std::span<const ValueId> roots) const;

 private:
  const Graph& graph_;
  // By value.
  std::vector<bool> follows_;        ///< from a product, element for element
  std::vector<bool> follows_alone_;  ///< and nothing else reads the steps between
  std::vector<bool> ends_;
};

}  // namespace fusile
