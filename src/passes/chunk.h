#pragma once

#include <exception>
#include <map>
#include <string>
#include <vector>

#include "graph/rewrite.h"

namespace fusile {

/// A value cannot be computed a chunk at a time, as when each of its elements depends on all chunks.
struct Unchunkable : std::exception {};

/// One chunk of the rows, or of the columns, of some products and of what is computed from them.
///
/// A part of a value is a matrix, given by a map from its two Role::Dim variables to the value's index. The variable
/// whose id is `axis` runs along the chunk. The map is pushed up through the graph until it slices a product's factor,
/// so no node that is as large as the product is left.
class Chunk {
 public:
  /// `follows` tells the values that depend on the products. Others of `many` elements are computed in parts too.
  Chunk(const Graph& graph, Rewriter& out, const std::vector<bool>& follows, int64_t many, int axis)
      : graph_(graph), out_(out), follows_(follows), many_(many), axis_(axis) {}

  /// Throws Unchunkable.
  ValueId part(ValueId value, const Shape& map, const Shape& sizes) { return out_.broadcast(part(value, map), sizes); }

  /// A product like `dot` of other operands, which lie with their rows or, if transposed, their columns contiguous.
  ValueId multiply(const Node& dot, const std::vector<ValueId>& operands, const std::vector<bool>& are_transposed);

  /// Of all parts of the products that it has computed. A shorter one takes about as long as one of `least_length`.
  int64_t product_elements(int64_t least_length) const;

 private:
  /// It has size 1 along a variable that the map lacks.
  ValueId part(ValueId value, const Shape& map);
  ValueId compute(ValueId value, const Shape& map);
  ValueId of_product(ValueId value, const Shape& map);
  ValueId of_reduction(const Node& node, const Shape& map);
  ValueId of_gather(const Node& node, const Shape& map);
  ValueId of_cat(const Node& node, const Shape& map);
  /// The map with its `dims` running over all of the value, along the variable that is not the chunk's.
  Shape with_whole(ValueId value, Shape map, const std::vector<int>& dims) const;

  const Graph& graph_;
  Rewriter& out_;
  const std::vector<bool>& follows_;
  int64_t many_;
  int axis_;
  std::map<std::pair<ValueId, std::string>, ValueId> parts_;
  std::map<std::pair<ValueId, std::string>, ValueId> products_;
};

/// Whether the library is handed that operand of a matrix product with its columns contiguous.
bool is_transposed(const Node& dot, int operand);

}  // namespace fusile
