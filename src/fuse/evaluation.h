#pragma once

#include "graph/graph.h"

namespace fusile {

/// One computation of a value: in the loops of `root`, at `index`.
struct Evaluation {
  ValueId root;
  Shape index;
  uint64_t guards = 0;  ///< tells apart the paths through the pieces of Cats
  int growth = 1;       ///< of the index, on its way here
  bool operator==(const Evaluation& other) const {
    return root == other.root && index == other.index && guards == other.guards;
  }
};

}  // namespace fusile
