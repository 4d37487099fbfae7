#pragma once

#include <optional>

#include "kernel/body/body.h"

namespace fusile {

/// An axis along which a pointwise body chooses between the pieces of a Cat.
struct ConcatSplits {
  int axis;
  Shape edges;  ///< of the parts, in order, from 0 to the extent

  Expr length(size_t part) const { return edges[part + 1] - edges[part]; }
  size_t part_count() const { return edges.size() - 1; }
  bool are_even() const;
};

/// Nothing if there is no such axis, or if the parts would be too short for vectors. The edges of a pad do not count,
/// since a constant costs nothing to evaluate.
std::optional<ConcatSplits> find_concat_splits(const Body& body);

}  // namespace fusile
