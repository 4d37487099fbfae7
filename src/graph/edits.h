#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "graph/place.h"

namespace fusile {

/// Which operand of its Call the node is the new contents of, if it is such a Result.
std::optional<int> overwritten_operand(const Node& node);

/// A Cat, a Scatter or a call's overwritten operand that is made by changing a mutated input, right where that lies.
struct Edit {
  ValueId input;
  Place place;  ///< within the input; the storage is left unset
  /// By operand: whether it is there already. The other pieces of a Cat are written.
  std::vector<bool> kept;

  bool writes() const { return std::ranges::count(kept, false) > 0; }
};

struct Edits {
  std::map<ValueId, Edit> by_value;
  /// The inputs whose mutation these edits accomplish.
  std::set<ValueId> inputs;
  /// The nodes that read those inputs or the edits. Each must be computed where it stands, before the next edit.
  std::vector<ValueId> readers;
};

/// Finds the mutations that need only touch what changes, as in `cache[:, :, position] = key`. A mutation qualifies if
/// it is a chain of edits of the input's old contents, and nothing reads a state that a later edit has overwritten.
/// `uses` says which nodes are live.
Edits find_edits(const Graph& graph, std::span<const int> uses);

}  // namespace fusile
