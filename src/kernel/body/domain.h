#pragma once

#include <variant>
#include <vector>

#include "kernel/body/body.h"

namespace fusile {

/// The loops of a group, and where each of its outputs and reductions stands in them. A scan counts as a
/// reduction here, and the axes that it runs along as reduced.
struct Domain {
  std::vector<Body::Axis> axes;
  /// The reductions in graph order, then the outputs. Each index visits every element once, of the reduction's operand
  /// or of the output.
  struct Anchor {
    ValueId value;
    int output;  ///< which output this is, or -1 for a reduction
    Shape index;
  };
  std::vector<Anchor> anchors;
};

/// The row-major position of the result that a Reduce or Scan yields where its operand is at `index`.
Expr own_position(const Node& node, Shape index);

/// The anchors are lined up so that they read the same elements at the same points, wherever that can be arranged.
/// The caller has yet to check that every reduction is read at its own point.
std::variant<Domain, Refusal> find_domain(const Group& group);

}  // namespace fusile
