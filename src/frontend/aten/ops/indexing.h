#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "frontend/aten/call.h"

namespace fusile::aten {

/// Some elements of a tensor, chosen by index tensors, to be read or written.
struct Selection {
  std::vector<Value> indices;  ///< int64, all of the selection's sizes
  op::Gather where;

  Shape sizes() const { return indices[0].sizes(); }
  std::vector<ValueId> index_ids() const;
};

/// Indexes the sorted `dims` of `source` at once. The selection has the other dimensions, and from dimension `first`
/// on, those of the indices broadcast together.
Selection select_slices(Value source, const Dims& dims, std::vector<Value> indices, int first, bool wraps);
inline Selection rows_of(Value table, Value rows, bool wraps = false) {
  return select_slices(table, {0}, {rows}, 0, wraps);
}
/// As `source[indices]` in Python, with nothing for each whole dimension.
Selection select_by_indices(Value source, const std::vector<std::optional<Value>>& given);
/// One element for each of `indices`, which have the source's rank and give the position along `dim`.
Selection select_elements(Value source, int dim, Value indices);

/// `base` with `values`, which are broadcast to the selection, written or combined into it.
Value put(const Call& call, Value base, const Selection& selection, Value values, std::optional<ScalarOp> combine = {});

inline Value at_least_1d(Value x) { return x.rank() == 0 ? x.unsqueeze(0) : x; }

/// `result[i] = source[i with indices[i] along dim]`, for indices of the source's rank. None may be negative.
Value gather_along(Value source, int dim, Value indices);
/// `source` with dimension `dim` replaced by the dimensions of `indices`. Only with `wraps` may one be negative.
Value look_up(Value source, int dim, Value indices, bool wraps = false);

/// A view is a small part of a tensor that has so many times its elements.
constexpr int64_t kSmallPart = 8;

/// In a tensor that fills its memory.
inline Shape index_at_address(const Expr& address, const Shape& sizes, const Shape& strides) {
  Shape index;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    index.push_back(sizes[dim] == 1 ? 0 : mod(floor_div(address, strides[dim]), sizes[dim]));
  return index;
}

/// Of a Cat. If that stands for a write to a slice, it is likely a part of the old tensor.
inline ValueId largest_piece(const Graph& graph, const Node& cat) {
  return std::ranges::max(cat.operands, {}, [&](ValueId piece) { return element_count(graph[piece].sizes).hint(); });
}

}  // namespace fusile::aten
