#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace fusile {

/// All that a kernel is a function of. It names nothing in the graph that it came from: nodes and symbolic sizes are
/// renumbered in an order that depends only on the group's structure.
///
/// The kernel's buffers are the Input nodes by position, then the outputs. Each points at its first element.
struct Group {
  struct Output {
    ValueId value;
    Shape strides;
    /// The input buffers that lie in the memory that this output overwrites, each at its distance in elements.
    struct Overlap {
      int input;
      Expr distance;
    };
    std::vector<Overlap> overlaps = {};
  };
  Graph graph;
  std::vector<Output> outputs;
  /// The Role::Size variables, by id.
  std::vector<Expr> sizes;
};

/// Equal for groups that compile to the same kernel.
std::string to_text(const Group& group);

}  // namespace fusile
