#pragma once

#include <span>

#include "fuse/policy.h"
#include "graph/graph.h"

namespace fusile::autotune {

/// A matrix product that the graph computes twice, by primitives and by a library call. What no node uses never runs.
struct RivalProducts {
  /// A Copy of the generated product, which all users read.
  ValueId generated;
  /// The call's Result. It comes earlier, and nothing uses it.
  ValueId library;
  bool generated_by_default;
};

/// Puts the library's result in the place of each product that `policy` does not want generated.
Graph choose_products(Graph graph, std::span<const RivalProducts> products, FusionPolicy& policy);

}  // namespace fusile::autotune
