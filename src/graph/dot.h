#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/graph.h"

namespace fusile {

/// The host's matrix products and convolutions. It may be used from many threads at once.
class DotLibrary {
 public:
  /// What the passes need to know of how the library treats one Dot.
  struct Habits {
    /// It uses the device so badly that a generated product is faster.
    bool is_slow = false;
    /// It is several times slower unless each row's length is a multiple of so many elements.
    int row_alignment = 1;
    /// It converts images to channels-last and back, unless it is given that.
    bool works_in_channels_last = false;
    /// It adds a convolution's bias in a pass of its own, after rounding.
    bool adds_bias_apart = false;
  };

  virtual ~DotLibrary() = default;

  virtual Habits habits(const Graph& graph, const Node& dot) const = 0;
  /// The call that computes the node from its operands. It needs no `operand_strides`.
  virtual op::Call call(const Graph& graph, const Node& dot) const = 0;
  /// The call that packs a convolution's filters into an opaque object, if the library has a layout of its own. A Dot
  /// that is given that object for its filters has no addend, and takes and gives channels-last.
  virtual std::optional<op::Call> packing(const Graph& graph, const Node& dot) const = 0;
};

/// Those of a Dot that has a fallback, or else none.
inline DotLibrary::Habits habits_of(const Graph& graph, const Node& node) {
  const auto* dot = node.as<op::Dot>();
  return dot != nullptr && dot->fallback ? dot->fallback->library->habits(graph, node) : DotLibrary::Habits();
}

/// The dimension of an image's channels, and of those that a filter reads.
constexpr int kChannels = 1;

inline bool is_convolution(const Node& node) { return node.is<op::Dot>() && node.as<op::Dot>()->window; }

inline bool has_finite_scale(const Node& dot) { return std::isfinite(static_cast<float>(dot.as<op::Dot>()->alpha)); }

/// A convolution of each channel with a filter of its own.
inline bool is_depthwise(const Graph& graph, const Node& node) {
  return is_convolution(node) && node.as<op::Dot>()->window->groups == node.sizes[1] &&
         graph[node.operands[0]].sizes[1] == node.sizes[1];
}

/// How many products each element of a Dot's result sums. Not for a transposed convolution, nor for packed filters.
inline Expr depth_of(const Graph& graph, const Node& dot) {
  const Shape& right = graph[dot.operands[1]].sizes;
  return is_convolution(dot) ? element_count({right.begin() + 1, right.end()}) : graph[dot.operands[0]].sizes.back();
}

/// A Dot as a batch of matrix products, by the hints of its sizes. A convolution has a row for each pixel.
struct ProductShape {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};
inline ProductShape shape_of(const Graph& graph, const Node& dot) {
  const auto count = [](const Expr& size) { return std::max<int64_t>(size.hint(), 1); };
  const int64_t results = count(element_count(dot.sizes));
  const int64_t columns = count(is_convolution(dot) ? dot.sizes[kChannels] : dot.sizes.back());
  const int64_t rows = is_convolution(dot) ? count(results / columns) : count(dot.sizes.end()[-2]);
  return {results / rows / columns, rows, columns, depth_of(graph, dot).hint()};
}

/// The same order of dimensions, but for one that is moved innermost.
inline Shape strides_with_innermost(int dim, const Shape& sizes, const Shape& strides) {
  std::vector<int> order = stride_order(strides);
  std::erase(order, dim);
  order.push_back(dim);
  return dense_strides(sizes, order);
}

inline Shape channels_last(const Shape& sizes) {
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + kChannels, order.begin() + kChannels + 1, order.end());
  return dense_strides(sizes, order);
}

}  // namespace fusile
