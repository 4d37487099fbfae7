#include "frontend/aten/ops/named_slices.h"

namespace fusile::aten {
namespace {

constexpr int64_t kSlicesForEachIndex = 8;

/// With a size of 1 wherever they are only broadcast.
Value distinct_part(Value indices) {
  const auto* view = indices.graph()[indices.id()].as<op::View>();
  const Shape map = view != nullptr ? view->map : index_of(indices.sizes());
  const Shape index = index_of(indices.sizes());
  for (int dim = 0; dim < indices.rank(); ++dim) {
    if (!mentions(map, index[dim])) indices = indices.slice(dim, 0, 1);
  }
  return indices;
}

}  // namespace

Value slots_by_slice(const Call& call, Value indices, Value slots, const Expr& count, const Expr& absent, bool wraps) {
  const Value none = call.iota(absent, {count});
  return put(call, none, rows_of(none, indices, wraps), slots);
}

Value on_named_slices(const Call& call, Value base, const Selection& selection,
                      const std::function<Value(Value base, const Selection&)>& write) {
  const auto& [map, dims, wraps] = selection.where;
  // Which slot they agree on is a race on a GPU, though no result depends on it.
  if (dims.size() != 1 || call.settings().deterministic || is_empty(selection.sizes())) return write(base, selection);
  const int dim = dims[0];
  const Value distinct = distinct_part(selection.indices[0]);
  const Expr count = element_count(distinct.sizes());
  if (count.range().min < 1 || base.size(dim).hint() < kSlicesForEachIndex * count.hint())
    return write(base, selection);

  const Value indices = distinct.reshape({count});
  const Value by_slice =
      slots_by_slice(call, indices, call.iota(index_of({count})[0], {count}), base.size(dim), 0, wraps);
  const Value slots = look_up(by_slice, 0, indices, wraps);
  const Selection in_slots{{slots.reshape(distinct.sizes()).broadcast(selection.sizes())}, {map, dims, false}};
  const Value written = write(look_up(base, dim, indices, wraps), in_slots).to(base.dtype());
  return put(call, base, select_slices(base, {dim}, {indices}, dim, wraps), look_up(written, dim, slots));
}

}  // namespace fusile::aten
