#pragma once

#include "graph/graph.h"

// What the passes take for granted, checked for a graph that no lowering made. Each function throws Error, and expects
// `graph` to hold what came earlier, verified. Indices are checked for the examples of the symbolic sizes.

namespace fusile {

void verify(const Graph& graph, const Node& node);
void verify(const Graph& graph, const Contract::Output& output);
void verify(const Graph& graph, const Contract::Mutation& mutation);

}  // namespace fusile
