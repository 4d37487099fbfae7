#pragma once

#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "bufferize/place.h"

namespace fusile {

/// How a value gets into memory.
enum class Materialization : uint8_t {
  Optional,  ///< fusion decides
  Staged,    ///< computed in one place, and stored unless all its users share that kernel
  Required,  ///< a kernel must store it
  Given,     ///< no kernel computes it: an input, a library result, what is put together in memory
};

/// A storage as it is from one overwriting to the next.
struct Version : Storage {
  StorageId memory = -1;  ///< the first version of the same memory
  StorageId next = -1;
  /// The versions that a library result may be a view of.
  std::set<StorageId> viewed = {};
};

/// Where everything lives, if it is stored.
///
/// Steps depend on each other through storages alone. Whoever reads a version runs after all that write it, and before
/// all that write the next. Where several values are written into one version, each is a Copy that no node uses.
struct BufferAssignment {
  std::vector<Version> storages;
  /// By value. A View or a Call has no place, and Updates have that of their Scatter.
  std::vector<Place> places;
  std::vector<Materialization> materialization;
  /// The calls that must run, with their operands.
  std::unordered_map<ValueId, std::vector<Place>> calls;
  std::vector<Place> outputs;
  /// This node and all later ones were added by the pass.
  ValueId first_appended = 0;
  /// For each of those that is there for another node's sake, in order: that node.
  std::vector<ValueId> appended_for;

  /// The value itself or, for one that the pass added, what it is a copy of.
  ValueId original_of(const Graph& graph, ValueId value) const;
  /// Where in the user's program the value belongs: with its original or, for a copy of a constant, with its user.
  ValueId position_of(const Graph& graph, ValueId value) const;
  /// The user's operator that made the value, or what it is a copy of.
  Origin origin_of(const Graph& graph, ValueId value) const;
};

/// Gives each value the layout that the signature or a library call needs, else eager's, else that of its operands.
/// Where one value is needed in a second place, a Copy is appended to the graph for fusion to absorb.
BufferAssignment assign_buffers(Graph& graph);

/// A View of the tensor at `place`, as a place of its own if strides can express it.
std::optional<Place> view_of(const Place& place, const Node& view);

}  // namespace fusile
