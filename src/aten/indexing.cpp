// Reads at positions that come from a tensor.

#include "aten/indexing.h"

#include <algorithm>

#include "aten/rules.h"

namespace fusile::aten {
namespace {

/// The indices have the result's sizes.
Value gather(Value source, const Values& indices, op::Gather how) {
  std::vector<ValueId> ids;
  for (const Value index : indices) ids.push_back(index.id());
  decline_unless(!is_empty(source.sizes()) || is_empty(indices[0].sizes()));  // every index is out of range
  return source.with(source.graph().gather(source.id(), std::move(ids), std::move(how)));
}

/// Indexes the sorted `dims` of `source` at once. The result has the other dimensions, and from dimension `first` on,
/// those of the indices broadcast together.
Value advanced_index(Value source, const Dims& dims, Values indices, int first, bool wraps) {
  Shape block;
  for (const Value index : indices) block = broadcast_sizes(block, index.sizes());
  Dims others = dim_range(0, source.rank());
  std::erase_if(others, [&](int dim) { return std::ranges::binary_search(dims, dim); });
  Shape sizes;
  for (const int dim : others) sizes.push_back(source.size(dim));
  sizes.insert(sizes.begin() + first, block.begin(), block.end());

  const Shape position = index_of(sizes);
  const Shape in_block(position.begin() + first, position.begin() + first + std::ssize(block));
  for (Value& index : indices) index = index.to(DType::Int64).view(sizes, broadcast_index(in_block, index.sizes()));
  Shape map(source.rank());
  for (int k = 0; k < std::ssize(others); ++k) map[others[k]] = position[k < first ? k : k + block.size()];
  return gather(source, indices, {map, dims, wraps});
}

Value at_least_1d(Value x) { return x.rank() == 0 ? x.unsqueeze(0) : x; }

Value index(const Call& call) {
  const std::vector<std::optional<Value>> given = call.tensors(1);
  Dims dims;
  Values indices;
  for (int dim = 0; dim < std::ssize(given); ++dim) {
    const std::optional<Value> positions = given[dim];
    if (!positions) continue;
    decline_unless(positions->dtype() == DType::Int64 || positions->dtype() == DType::Int32);  // not a mask
    dims.push_back(dim);
    indices.push_back(*positions);
  }
  decline_unless(!dims.empty());
  // As in NumPy, the indexed dimensions move to the front if a slice lies between them.
  const bool adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
  return advanced_index(call.tensor(0), dims, indices, adjacent ? dims.front() : 0, /*wraps=*/true);
}

Value index_select(const Call& call) {
  const Value source = at_least_1d(call.tensor(0));
  return look_up(source, call.dim(1, source.rank()), at_least_1d(call.tensor(2))).reshape(call.sizes());
}

Value gather_elements(const Call& call) {
  const Value source = at_least_1d(call.tensor(0));
  return gather_along(source, call.dim(1, source.rank()), at_least_1d(call.tensor(2))).reshape(call.sizes());
}

Value take(const Call& call) {
  const Value source = call.tensor(0);
  return advanced_index(source.reshape({element_count(source.sizes())}), {0}, {call.tensor(1)}, 0, /*wraps=*/true);
}

}  // namespace

Value gather_along(Value source, int dim, Value indices) {
  Shape map = index_of(indices.sizes());
  map[dim] = 0;
  return gather(source, {indices.to(DType::Int64)}, {map, {dim}, /*wraps=*/false});
}

Value look_up(Value source, int dim, Value indices) {
  return advanced_index(source, {dim}, {indices}, dim, /*wraps=*/false);
}

Rules indexing_rules() {
  return {
      {"embedding", [](const Call& call) { return look_up(call.tensor(0), 0, call.tensor(1)); }},
      {"index.Tensor _unsafe_index.Tensor", index},
      {"index_select", index_select},
      {"gather", gather_elements},
      {"take", take},
  };
}

}  // namespace fusile::aten
