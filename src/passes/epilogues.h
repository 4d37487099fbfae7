#pragma once

#include <set>

#include "graph/graph.h"

namespace fusile {

/// The elementwise work that a product's kernel would take over from a kernel of its own, and what that moves.
struct Epilogue {
  int64_t loaded_bytes = 0;  ///< besides the product, as of a residual
  int64_t stored_bytes = 0;
  int work = 0;                ///< in additions, for each result
  bool keeps_product = false;  ///< that is stored all the same, as for the backward
  bool is_totalled = false;    ///< nothing is left of it but one total along its rows or its columns
  /// It could run during the next tile: it has no long function, no index to check, and no load before the rounding.
  bool can_overlap = true;
};

/// Finds them in a graph that still has its Dots. `gelu(x @ w)` has one. `layer_norm(x @ w + r)` has none, since the
/// norm's kernel reads the one tensor or the other. Where two products meet, the shallower takes the work, unless they
/// share a factor and so a kernel.
class EpilogueFinder {
 public:
  explicit EpilogueFinder(const Graph& graph);

  std::optional<Epilogue> find(ValueId dot) const;

 private:
  /// What follows from a product, element for element.
  struct Reach {
    std::set<ValueId> values;
    std::set<ValueId> stored;
    std::set<ValueId> totals;
    bool keeps_product = false;
  };
  Reach follow(ValueId dot) const;
  /// Adds what else those values are made from. False if that is a product which is to take them.
  bool add_sources(ValueId dot, const Reach& reach, Epilogue& epilogue) const;
  bool fuses_totals(ValueId dot, const Reach& reach) const;
  bool is_in_memory(ValueId value) const;

  const Graph& graph_;
  std::vector<std::vector<ValueId>> users_;
  std::vector<bool> is_seen_;  ///< by the caller
};

}  // namespace fusile
