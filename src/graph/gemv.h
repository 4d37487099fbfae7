#pragma once

#include "graph/graph.h"

// A GEMV is a matrix product of a few rows of *activations* with a *weight*. Reading the weight takes all its time, so
// whatever computes the weight is done as it is read, and never stored.

namespace fusile {

constexpr int64_t kMaxGemvRows = 32;

inline bool is_gemv(const Node& node) { return node.is<op::Reduce>() && node.as<op::Reduce>()->is_gemv; }

/// Which operand of a Dot holds the activations, if the Dot has the shape of a GEMV.
std::optional<int> activations_of(const Graph& graph, const Node& dot);

}  // namespace fusile
