#pragma once

#include "graph/graph.h"

namespace fusile {

bool has_invariant_inputs(const Graph& graph);

/// By value: whether it is the same on every call, because it follows from invariant inputs and constants alone.
std::vector<bool> find_invariant(const Graph& graph);

}  // namespace fusile
