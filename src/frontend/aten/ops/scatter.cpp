// Writes at positions that come from a tensor.

#include <algorithm>
#include <cmath>
#include <utility>

#include "frontend/aten/ops/indexing.h"
#include "frontend/aten/ops/named_slices.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

using Combine = std::optional<ScalarOp>;

/// Combines `values` into `base` as the reduction that PyTorch calls `name`.
Value put_reduced(const Call& call, Value base, const Selection& selection, Value values, std::string_view name,
                  bool include_self) {
  const ScalarOp combine = name == "prod" || name == "multiply" ? ScalarOp::Mul
                           : name == "amax"                     ? ScalarOp::Max
                           : name == "amin"                     ? ScalarOp::Min
                                                                : ScalarOp::Add;
  decline_unless(combine != ScalarOp::Add || name == "mean" || name == "sum" || name == "add");
  const DType dtype = base.dtype();
  if (!include_self) base = put(call, base, selection, call.full(identity_of(combine, dtype), dtype));
  const Value combined = put(call, base, selection, values, combine);
  if (name != "mean") return combined;
  decline_unless(is_float(dtype));
  const Value counts =
      put(call, call.full(int64_t{include_self}, dtype, base.sizes()), selection, call.full(1.0, dtype), ScalarOp::Add);
  return combined / maximum(counts, 1);
}

/// A few writes to each row of a constant, as for one-hot labels or the gradient of `gather` or `topk`. Each element
/// compares its position with the indices, which fuses where a scatter would need the whole tensor in memory.
std::optional<Value> put_by_comparing(const Call& call, Value base, const Selection& selection, Value values,
                                      Combine combine) {
  constexpr int64_t kMaxWrites = 8;
  constexpr int64_t kShortRow = 512;
  if (!base.literal() || selection.where.dims.size() != 1) return {};
  const int dim = selection.where.dims[0];
  Shape rows = base.sizes();
  const Expr length = std::exchange(rows[dim], 1);
  Shape writes = selection.sizes();
  Shape map(writes.size());
  for (int other = 0; other < base.rank(); ++other) {
    const Expr& position = selection.where.map[other];
    if (rows[other] == 1) continue;
    if (position.kind() != Expr::Kind::Variable || position.role() != Role::Dim || writes[position.id()] != rows[other])
      return {};
    map[position.id()] = index_of(rows)[other];
    writes[position.id()] = 1;
  }
  const int64_t count = element_count(writes).constant().value_or(kMaxWrites + 1);
  if (count > (known_at_most(length, kShortRow) ? kMaxWrites : kMaxWrites / 2)) return {};

  const Value positions = call.narrow_iota(index_of(base.sizes())[dim], base.sizes());
  // Looking the indices up checks them.
  const Value all = call.iota(index_of({length})[0], {length});
  for (int64_t write = 0; write < count; ++write) {
    Shape index = unflatten_index(write, writes);
    std::ranges::transform(index, map, index.begin(), std::plus());
    const Value wanted = look_up(all, 0, selection.indices[0].view(rows, index), selection.where.wraps);
    const Value value = values.broadcast(selection.sizes()).view(rows, index);
    base = where(positions == wanted.to(positions.dtype()),
                 combine ? apply(*combine, {base, value}).to(base.dtype()) : value, base);
  }
  return base;
}

Value index_put(const Call& call) {
  const Value base = call.tensor(0);
  const std::vector<std::optional<Value>> indices = call.tensors(1);
  Value values = call.tensor(2);
  decline_unless(values.dtype() == base.dtype());
  const bool accumulates = call.flag(3);
  if (std::optional<Value> mask = indices.back(); mask && mask->dtype() == DType::Bool) {
    // One value for all that one mask selects needs no positions.
    decline_unless(std::ranges::count(indices, false, &std::optional<Value>::has_value) + 1 == std::ssize(indices));
    decline_unless(element_count(values.sizes()) == 1);
    const Shape sizes = base.sizes();
    decline_unless(mask->rank() + std::ssize(indices) - 1 <= base.rank());
    const auto first = sizes.begin() + std::ssize(indices) - 1;
    mask->require_sizes({first, first + mask->rank()});
    while (mask->rank() + std::ssize(indices) - 1 < base.rank()) mask = mask->unsqueeze(mask->rank());
    values = values.reshape({});
    return where(*mask, accumulates ? (base + values).to(base.dtype()) : values, base);
  }
  const Selection selection = select_by_indices(base, indices);
  return put(call, base, selection, values, accumulates ? Combine(ScalarOp::Add) : std::nullopt);
}

Value embedding_backward(const Call& call) {
  constexpr int64_t kRowsForEachIndex = 2;
  decline_unless(is_integer(call.tensor(1).dtype()));
  Value rows = call.operand(1, DType::Int64);
  Shape sizes = call.sizes();
  if (is_empty(rows.sizes())) return call.full(0.0, call.dtype(), sizes);
  const Expr count = element_count(rows.sizes());
  const Value padding = call.operand(3, DType::Int64);
  Value gradient = call.tensor(0);
  // The padding is cleared in whichever is smaller.
  const bool is_padded = padding.literal() != -1;
  const bool clears_table = is_padded && sizes[0].hint() < count.hint();
  if (is_padded && !clears_table) gradient = where(rows.unsqueeze(rows.rank()) == padding, 0, gradient);
  // Wide sums have slots, and a last one of zeros. If a later call has more indices than rows, each row is a slot.
  std::optional<Value> slots;
  if (is_half(call.dtype()) && sizes[0].hint() >= kRowsForEachIndex * std::max<int64_t>(count.hint(), 1)) {
    const Value positions = call.iota(flatten_index(index_of(rows.sizes()), rows.sizes()), rows.sizes());
    const Value own =
        known_at_most(count, sizes[0]) ? positions : where(call.iota(count - sizes[0], {}) <= 0, positions, rows);
    const Expr last = min(count, sizes[0]);
    slots = slots_by_slice(call, rows, own, std::exchange(sizes[0], last + 1), last, /*wraps=*/false);
    rows = look_up(*slots, 0, rows);
  }
  const Value zeros = call.full(0.0, math_dtype(call.dtype()), sizes);
  const auto totals = [&](Value base, Value values) {
    return put(call, base, rows_of(base, rows), values, ScalarOp::Add);
  };
  Value sums = totals(zeros, gradient);
  if (clears_table) sums = where(call.iota(index_of(sizes)[0], sizes) == padding, 0, sums);
  if (call.flag(4)) sums = sums / maximum(totals(zeros.slice(1, 0, 1), call.full(1.0, zeros.dtype())), 1);
  return slots ? look_up(sums.to(call.dtype()), 0, *slots) : sums;
}

/// The arguments (self, dim, index) of the operators that write whole slices, or single elements.
struct Target {
  Value base;
  Selection selection;
  bool writes_slices;
};

Target slices(const Call& call, bool wraps = false) {
  const Value base = at_least_1d(call.tensor(0));
  decline_unless(call.tensor(2).rank() <= 1);
  const int dim = call.dim(1, base.rank());
  return {base, select_slices(base, {dim}, {at_least_1d(call.tensor(2))}, dim, wraps), true};
}

Target elements(const Call& call) {
  const Value base = at_least_1d(call.tensor(0));
  return {base, select_elements(base, call.dim(1, base.rank()), at_least_1d(call.tensor(2))), false};
}

/// Argument 3: a number, or a tensor. For single elements, only the corner of it that the indices cover is used.
Value source_for(const Call& call, const Target& target) {
  if (!call.is_tensor(3)) return call.checked_operand(3);
  const Value source = at_least_1d(call.tensor(3));
  const Shape sizes = target.selection.sizes();
  decline_unless(source.dtype() == call.dtype() && source.rank() == std::ssize(sizes));
  if (target.writes_slices) source.require_sizes(sizes);
  for (int dim = 0; dim < source.rank(); ++dim)
    source.require_at_most(sizes[dim], source.size(dim), "the source is too small");
  return source.view(sizes, index_of(sizes));
}

/// Whether eager accumulates in float32. On the CPU it does for 16-bit floats in `scatter_add` and its kin, and where
/// `index_add` calls that.
bool accumulates_wide(const Call& call, const Target& target, bool adds_plainly) {
  const int dim = call.dim(1, target.base.rank());
  const int last = target.base.rank() - 1;
  const bool calls_scatter =
      adds_plainly && last > 0 && (dim == 0 || dim == last) && call.tensor(2).dtype() == DType::Int64;
  return is_half(target.base.dtype()) && (!target.writes_slices || calls_scatter);
}

/// Makes a rule of `write`, which is not asked when there is no index.
auto writing(const std::function<Target(const Call&)>& find_target,
             const std::function<Value(const Call&, const Target&)>& write) {
  return [=](const Call& call) {
    if (is_empty(call.tensor(2).sizes())) {
      decline_unless(!call.is_tensor(3) || call.tensor(3).rank() == 0 || is_empty(call.tensor(3).sizes()));
      return call.tensor(0);
    }
    return write(call, find_target(call)).reshape(call.sizes());
  };
}

Value replace(const Call& call, const Target& target) {
  return put(call, target.base, target.selection, source_for(call, target));
}

Value fill(const Call& call, const Target& target) {
  return put(call, target.base, target.selection, call.item_operand(3));
}

Value accumulate(const Call& call, const Target& target) {
  const Value source = source_for(call, target);
  const bool is_plain = !call.has(4) || call.checked_operand(4).literal() == 1;
  const Value values = is_plain ? source : source * call.operand(4);
  if (!accumulates_wide(call, target, is_plain)) return put(call, target.base, target.selection, values, ScalarOp::Add);
  return on_named_slices(call, target.base, target.selection, [&](Value base, const Selection& selection) {
    return put(call, base.widened(), selection, values, ScalarOp::Add);
  });
}

Value reduce(const Call& call, const Target& target) {
  const bool is_wide = accumulates_wide(call, target, false);
  const auto write = [&](Value base, const Selection& selection) {
    return put_reduced(call, is_wide ? base.widened() : base, selection, source_for(call, target), call.word(4),
                       !call.has(5) || call.flag(5));
  };
  return is_wide || call.word(4) == "mean" ? on_named_slices(call, target.base, target.selection, write)
                                           : write(target.base, target.selection);
}

Value put_flat(const Call& call) {
  const Value flat = call.tensor(0).reshape({element_count(call.sizes())});
  const Shape count{element_count(call.tensor(1).sizes())};
  decline_unless(call.tensor(1).dtype() == DType::Int64 && call.tensor(2).dtype() == call.dtype() && !is_empty(count) &&
                 element_count(call.tensor(2).sizes()) == count[0]);
  const Selection selection = rows_of(flat, call.tensor(1).reshape(count), /*wraps=*/true);
  const Combine combine = call.flag(3) ? Combine(ScalarOp::Add) : std::nullopt;
  return put(call, flat, selection, call.tensor(2).reshape(count), combine).reshape(call.sizes());
}

/// Within given bounds. A GPU's atomics would contend for the few bins, so there each bin counts its own.
Value histogram(const Call& call) {
  constexpr int64_t kFewBins = 256;
  const Value x = call.tensor(0).reshape({element_count(call.tensor(0).sizes())});
  const int64_t count = call.constant(1);
  decline_unless(!is_empty(x.sizes()) && !is_half(x.dtype()) && call.real(2) < call.real(3) &&
                 std::isfinite(call.real(3) - call.real(2)));
  decline_unless(call.on_cpu() ? is_float(x.dtype()) : count <= kFewBins && !call.settings().deterministic);
  const Value wide = is_float(x.dtype()) ? x : x.to(DType::Int64);
  const Value least = call.operand(2, wide.dtype());
  const Value most = call.operand(3, wide.dtype());
  decline_unless(least.literal() < most.literal() && x.dtype() != DType::Bool);
  const Value is_inside = (wide >= least) & (wide <= most);
  const Value bins = minimum(where(is_inside, (wide - least) * count / (most - least), 0).to(DType::Int32), count - 1);
  if (call.on_cpu()) {
    const Value zeros = call.full(int64_t{0}, DType::Int64, {count});
    return put(call, zeros, rows_of(zeros, bins), is_inside, ScalarOp::Add);
  }
  const Value own = call.narrow_iota(index_of({count})[0], {count}).unsqueeze(1);
  return sum((is_inside & (bins == own)).to(DType::Int64), {1}).squeeze({1});
}

}  // namespace

Value put(const Call& call, Value base, const Selection& selection, Value values, Combine combine) {
  const DType dtype = base.dtype();
  values = values.to(dtype);
  decline_unless(!combine || !is_float8(dtype));
  if (const std::optional<Value> compared = put_by_comparing(call, base, selection, values, combine)) return *compared;
  if (!call.on_cpu()) {
    // Threads race where indices repeat. ATen sorts them when asked to be deterministic.
    decline_unless(!call.settings().deterministic || values.literal() || (combine && !is_float(dtype)));
    if (combine && byte_size(dtype) < 4) {
      return on_named_slices(call, base, selection, [&](Value narrow, const Selection& part) {
        return put(call, narrow.to(is_float(dtype) ? DType::Float32 : DType::Int32), part, values, combine).to(dtype);
      });
    }
  }
  if (combine && dtype == DType::Bool)
    combine = *combine == ScalarOp::Add || *combine == ScalarOp::Max ? ScalarOp::Or : ScalarOp::And;
  const ValueId updates = values.broadcast(selection.sizes()).id();
  return base.with(base.graph().scatter(base.id(), updates, selection.index_ids(), selection.where, combine));
}

Rules scatter_rules() {
  const auto plain_slices = [](const Call& call) { return slices(call); };
  return {
      {"index_put _unsafe_index_put", index_put},
      {"embedding_dense_backward", embedding_backward},
      {"put", put_flat},
      {"histc", histogram},
      {"index_copy", writing(plain_slices, replace)},
      {"index_fill.int_Scalar index_fill.int_Tensor",
       writing([](const Call& call) { return slices(call, /*wraps=*/true); }, fill)},
      {"index_add", writing(plain_slices, accumulate)},
      {"index_reduce", writing(plain_slices, reduce)},
      {"scatter.src scatter.value", writing(elements, replace)},
      {"scatter_add", writing(elements, accumulate)},
      {"scatter.reduce scatter.value_reduce scatter_reduce.two", writing(elements, reduce)},
  };
}

}  // namespace fusile::aten
