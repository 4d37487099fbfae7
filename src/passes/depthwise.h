#pragma once

#include "graph/dot.h"
#include "kernel/patterns/stencil.h"

namespace fusile {

/// Whether the node is a depthwise convolution, on a target that computes it as any other short sum over a window.
inline bool is_windowed_sum(const Graph& graph, const Node& node, const TargetInfo& target) {
  return shares_windows(target) && is_depthwise(graph, node) && !node.as<op::Dot>()->window->output_padding;
}

/// Whether the stencil schedule takes the filters of such a convolution.
inline bool has_small_window(const Graph& graph, const Node& node) {
  const auto is_short = [](const Expr& taps) { return taps.constant() && taps.hint() <= kMaxTapsInLine; };
  const op::Dot::Window& window = node.as<op::Dot>()->window.value();
  const Shape& filters = graph[node.operands[1]].sizes;
  return math_dtype(node.dtype) == DType::Float32 && std::all_of(filters.begin() + 1, filters.end(), is_short) &&
         std::ranges::all_of(window.strides, is_short) && depth_of(graph, node).hint() <= kMaxTaps;
}

}  // namespace fusile
