#pragma once

#include "graph/graph.h"

// What the passes take for granted, checked for a graph that no lowering made. Each function throws Error, and expects
// `graph` to hold what came earlier, verified. Indices are checked for the examples of the symbolic sizes.

namespace fusile {

void verify(const Graph& graph, const Node& node);
void verify(const Graph& graph, const GraphSignature::Output& output);
void verify(const Graph& graph, const GraphSignature::Mutation& mutation);

/// Checks a verified graph again, for other values of its symbolic sizes than their examples. `sizes` are by id.
void verify_at_sizes(const Graph& graph, std::span<const int64_t> sizes);

}  // namespace fusile
