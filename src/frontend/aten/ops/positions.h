#pragma once

#include "frontend/aten/call.h"

namespace fusile::aten {

/// `position` with a negative one counted from the end, as in Python. Its sign need not be known.
inline Expr from_front(const Expr& position, const Expr& size) {
  if (const auto known = position.constant()) return *known < 0 ? position + size : position;
  return position + size * min(max(-position, 0), 1);
}

/// The same for an index into `x`, which PyTorch 2.11 traces with no guard.
inline Expr checked_position(Value x, int dim, const Expr& index) {
  x.require_at_most(max(-index, index + 1), x.size(dim), "the index is out of range");
  return from_front(index, x.size(dim));
}

/// Where a slice of a dimension of `size` begins, given its optional `start` argument. It may lie past the end.
inline Expr slice_start(const Call& call, int start, const Expr& size) {
  return call.has(start) ? max(from_front(call.integer(start), size), 0) : 0;
}

/// The index within `size` that is nearest to `position`.
inline Expr nearest_inside(const Expr& position, const Expr& size) { return max(min(position, size - 1), 0); }

/// From the index into a diagonal of these sizes, which runs along the last, to that into the tensor.
inline Shape diagonal_map(const Shape& sizes, int rows, int columns, const Expr& offset) {
  const Shape index = index_of(sizes);
  Shape map(sizes.size() + 1);
  for (int dim = 0, next = 0; dim < std::ssize(map); ++dim) {
    if (dim != rows && dim != columns) map[dim] = index[next++];
  }
  map[rows] = index.back() + max(-offset, 0);
  map[columns] = index.back() + max(offset, 0);
  return map;
}

}  // namespace fusile::aten
