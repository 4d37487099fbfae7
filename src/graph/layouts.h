#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "graph/place.h"

namespace fusile {

/// How a value gets into memory.
enum class Residence : uint8_t {
  Optional,  ///< fusion decides
  Staged,    ///< computed in one place, and stored unless all its users share that kernel
  Required,  ///< a kernel must store it
  Given,     ///< no kernel computes it: an input, a library result, a Cat whose pieces are written one by one
};

/// Where everything lives, if it is stored.
///
/// Steps depend on each other through storages alone. Whoever reads a storage runs after all that write it, except
/// that whoever reads an input runs before them. Where several values are written into one storage, each is a Copy
/// that no node uses.
struct Layouts {
  std::vector<Storage> storages;
  /// By storage: the storages that a library result may be a view of.
  std::vector<std::vector<StorageId>> viewed;
  /// By value. A View or a Call has no place.
  std::vector<Place> places;
  std::vector<Residence> residence;
  /// The calls that must run, with their operands.
  std::unordered_map<ValueId, std::vector<Place>> calls;
  std::vector<Place> outputs;
  /// This node and all later ones were added by the pass.
  ValueId first_appended = 0;
};

/// Gives each value the layout that the contract or a library call needs, else eager's, else that of its operands.
/// Where one value is needed in a second place, a Copy is appended to the graph for fusion to absorb.
Layouts assign_layouts(Graph& graph);

/// A View of the tensor at `place`, as a place of its own if strides can express it.
std::optional<Place> view_of(const Place& place, const Node& view);

}  // namespace fusile
