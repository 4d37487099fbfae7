// Reads at positions that come from a tensor.

#include "frontend/aten/ops/indexing.h"

#include <algorithm>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

Value gather(Value source, const Selection& selection) {
  return source.with(source.graph().gather(source.id(), selection.index_ids(), selection.where));
}

bool holds_indices(Value tensor) { return tensor.dtype() == DType::Int64 || tensor.dtype() == DType::Int32; }

/// In `x[arange(n), labels]`, the first index only says that each row keeps its place.
Selection without_positions(Value source, Selection selection) {
  const GraphBuilder& graph = source.graph();
  if (std::ranges::all_of(selection.indices, [&](Value index) { return is_factory(graph[index.id()]); }))
    return selection;
  auto& [map, dims, wraps] = selection.where;
  for (int k = static_cast<int>(dims.size()) - 1; k >= 0; --k) {
    const op::Iota* positions = graph[selection.indices[k].id()].as<op::Iota>();
    if (positions == nullptr || positions->value.kind() != Expr::Kind::Variable) continue;
    const Expr& position = positions->value;
    if (position.role() != Role::Dim || position.extent() != source.size(dims[k]) || mentions(map, position)) continue;
    map[dims[k]] = position;
    dims.erase(dims.begin() + k);
    selection.indices.erase(selection.indices.begin() + k);
  }
  return selection;
}

Value index(const Call& call) { return gather(call.tensor(0), select_by_indices(call.tensor(0), call.tensors(1))); }

Value index_select(const Call& call) {
  decline_unless(call.tensor(2).rank() <= 1);
  const Value source = at_least_1d(call.tensor(0));
  return look_up(source, call.dim(1, source.rank()), at_least_1d(call.tensor(2))).reshape(call.sizes());
}

Value gather_elements(const Call& call) {
  const Value source = at_least_1d(call.tensor(0));
  return gather_along(source, call.dim(1, source.rank()), at_least_1d(call.tensor(2))).reshape(call.sizes());
}

Value take(const Call& call) {
  const Value flat = call.tensor(0).reshape({element_count(call.tensor(0).sizes())});
  return gather(flat, select_slices(flat, {0}, {call.tensor(1)}, 0, /*wraps=*/true));
}

}  // namespace

std::vector<ValueId> Selection::index_ids() const {
  std::vector<ValueId> ids;
  for (const Value index : indices) ids.push_back(index.id());
  return ids;
}

Selection select_slices(Value source, const Dims& dims, Values indices, int first, bool wraps) {
  decline_unless(!is_empty(source.sizes()));  // every index is out of range
  decline_unless(std::ranges::all_of(indices, holds_indices));
  Shape block;
  for (const Value index : indices) block = broadcast_sizes(block, index.sizes());
  Dims others = dim_range(0, source.rank());
  std::erase_if(others, [&](int dim) { return std::ranges::binary_search(dims, dim); });
  Shape sizes;
  for (const int dim : others) sizes.push_back(source.size(dim));
  sizes.insert(sizes.begin() + first, block.begin(), block.end());

  for (const Value index : indices) index.broadcast(block);  // which checks that it can be
  const Shape position = index_of(sizes);
  const Shape in_block(position.begin() + first, position.begin() + first + std::ssize(block));
  for (Value& index : indices) index = index.to(DType::Int64).view(sizes, broadcast_index(in_block, index.sizes()));
  Shape map(source.rank());
  for (int k = 0; k < std::ssize(others); ++k) map[others[k]] = position[k < first ? k : k + block.size()];
  return {indices, {map, dims, wraps}};
}

Selection select_by_indices(Value source, const std::vector<std::optional<Value>>& given) {
  Dims dims;
  Values indices;
  for (int dim = 0; dim < std::ssize(given); ++dim) {
    const std::optional<Value> positions = given[dim];
    if (!positions) continue;
    decline_unless(holds_indices(*positions));  // not a mask
    dims.push_back(dim);
    indices.push_back(*positions);
  }
  decline_unless(!dims.empty() && std::ssize(given) <= source.rank());
  // As in NumPy, the indexed dimensions move to the front if a slice lies between them.
  const bool adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
  return without_positions(source, select_slices(source, dims, indices, adjacent ? dims.front() : 0, /*wraps=*/true));
}

Selection select_elements(Value source, int dim, Value indices) {
  decline_unless(!is_empty(source.sizes()) && holds_indices(indices) && indices.rank() == source.rank());
  for (int other = 0; other < source.rank(); ++other) {
    if (other != dim)
      source.require_at_most(indices.size(other), source.size(other), "the index is larger than the tensor");
  }
  Shape map = index_of(indices.sizes());
  map[dim] = 0;
  return {{indices.to(DType::Int64)}, {map, {dim}, /*wraps=*/false}};
}

Value gather_along(Value source, int dim, Value indices) {
  return gather(source, select_elements(source, dim, indices));
}

Value look_up(Value source, int dim, Value indices, bool wraps) {
  return gather(source, select_slices(source, {dim}, {indices}, dim, wraps));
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
