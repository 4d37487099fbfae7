#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "bufferize/place.h"

namespace fusile {

/// Which operand of its Call the node is the new contents of, if it is such a Result.
std::optional<int> overwritten_operand(const Node& node);

/// A Cat, a Scatter or a call's overwritten operand that is made by changing a tensor, right where that lies.
struct PartialUpdate {
  Place place;  ///< within the tensor; the storage is left unset
  /// By operand: whether it is there already. The other pieces of a Cat are written.
  std::vector<bool> kept;
  /// Its position in `PartialUpdates::targets`.
  size_t target = 0;
  /// It can run together with the edits just before it: nothing reads between them, and they write apart.
  bool joins_previous = false;

  bool writes() const { return std::ranges::count(kept, false) > 0; }
};

struct PartialUpdates {
  /// A tensor that a chain of edits changes.
  struct Target {
    ValueId first_state;
    Shape strides;
    /// Whether the edits may overwrite the first state itself. Otherwise they start from a copy.
    bool owns_first_state = true;
  };
  std::vector<Target> targets;
  std::map<ValueId, PartialUpdate> by_value;
  /// The inputs whose mutation these edits accomplish.
  std::set<ValueId> inputs;
  /// The nodes that read a state of a target. Each must be computed where it stands, before the next edit.
  std::vector<ValueId> readers;
};

/// Finds the writes that need only touch what changes, as in `cache[:, :, position] = key` or `out[i] = row`: chains of
/// edits in which nothing reads a state that a later edit has overwritten. `uses` says which nodes are live.
PartialUpdates find_partial_updates(const Graph& graph, std::span<const int> uses);

}  // namespace fusile
