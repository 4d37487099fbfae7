#pragma once

#include <span>
#include <variant>
#include <vector>

#include "bufferize/buffer_assignment.h"
#include "kernel/body/body.h"

namespace fusile {

/// What some roots compute from memory.
struct BackwardSlice {
  std::vector<ValueId> computed;
  std::vector<ValueId> loaded;  ///< other roots, and values that are Given
};

/// A group, and what its buffers and sizes are in the graph.
struct Extract {
  Group group;
  std::vector<Place> buffers;
  std::vector<Expr> sizes;
};

/// Cuts groups out of a graph whose roots have been chosen.
class Extractor {
 public:
  Extractor(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots);

  /// The values that one kernel for the sorted `members` computes and loads, each in graph order.
  BackwardSlice backward_slice(std::span<const ValueId> members) const;

  /// The kernel for the sorted `members` that stores `stored`. The group does not depend on the order of the graph's
  /// nodes, or on anything outside the cone but layouts.
  std::variant<Extract, Refusal> extract(std::span<const ValueId> members, std::span<const ValueId> stored) const;

 private:
  const Graph& graph_;
  const BufferAssignment& assignment_;
  const std::vector<bool>& roots_;
};

}  // namespace fusile
