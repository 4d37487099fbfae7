// Operators that only rearrange one tensor's elements. Whether eager copies them is the signature's concern.

#include <algorithm>
#include <utility>

#include "frontend/aten/ops/indexing.h"
#include "frontend/aten/ops/positions.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

Value transposed(Value x, int first, int second) {
  if (x.rank() < 2) return x;
  Dims order = dim_range(0, x.rank());
  std::swap(order[first], order[second]);
  return x.permute(order);
}

Value transpose(const Call& call) {
  return transposed(call.tensor(0), call.dim(1, call.rank()), call.dim(2, call.rank()));
}

/// The traced sizes tell which dimensions went.
Value squeeze(const Call& call) {
  const Value x = call.tensor(0);
  // Tracing lets a dimension be named twice.
  if (call.has(1)) call.dims(1, x.rank());
  Dims dropped;
  for (int dim = 0; dim < x.rank(); ++dim) {
    const size_t kept = dim - dropped.size();
    if (kept == call.sizes().size() || x.size(dim) != call.sizes()[kept]) dropped.push_back(dim);
  }
  return x.rank() - std::ssize(dropped) == call.rank() ? x.squeeze(dropped) : x.reshape(call.sizes());
}

/// A clone of a small part lets the whole be freed or overwritten, so fusion must be able to store it.
Value clone(const Call& call) {
  constexpr int64_t kClonedPart = 4;
  constexpr int64_t kManyElements = 1 << 14;
  const Value x = call.tensor(0);
  const Node& node = x.graph()[x.id()];
  if (!node.is<op::View>()) return x;
  const int64_t whole = element_count(x.graph()[node.operands[0]].sizes).hint();
  const bool is_small_part = whole >= std::max(kManyElements, kClonedPart * element_count(node.sizes).hint());
  return is_small_part ? x.with(x.graph().apply(ScalarOp::Copy, {x.id()})) : x;
}

Value slice(const Call& call) {
  const Value x = call.tensor(0);
  const int dim = call.dim(1, x.rank());
  return x.slice(dim, slice_start(call, 2, x.size(dim)), call.sizes()[dim], call.integer(4));
}

Value narrow(const Call& call) {
  const Value x = call.tensor(0);
  const int dim = call.dim(1, x.rank());
  return x.slice(dim, from_front(call.integer(2), x.size(dim)), call.sizes()[dim]);
}

Value selected(Value x, int dim, const Expr& position) {
  return x.slice(dim, from_front(position, x.size(dim)), 1).squeeze({dim});
}

Value select(const Call& call) {
  const Value x = call.tensor(0);
  const int dim = call.dim(1, call.rank() + 1);
  return x.slice(dim, checked_position(x, dim, call.integer(2)), 1).squeeze({dim});
}

Values split(const Call& call) {
  const int dim = call.dim(2, call.rank());
  Values pieces;
  Expr start;
  for (const TensorMeta& piece : call.results()) {
    pieces.push_back(call.tensor(0).slice(dim, start, piece.sizes[dim]));
    start += piece.sizes[dim];
  }
  return pieces;
}

Values unbind(const Call& call) {
  const int dim = call.dim(1, call.rank() + 1);
  Values pieces;
  while (pieces.size() < call.results().size()) pieces.push_back(selected(call.tensor(0), dim, std::ssize(pieces)));
  return pieces;
}

Value diagonal(const Call& call) {
  const Value x = call.tensor(0);
  return x.view(call.sizes(),
                diagonal_map(call.sizes(), call.dim(2, x.rank()), call.dim(3, x.rank()), call.integer(1)));
}

Value unfold(const Call& call) {
  const Value x = call.tensor(0);
  if (x.rank() == 0) return x;
  const int dim = call.dim(1, x.rank());
  Shape map = index_of(call.sizes());
  map[dim] = map[dim] * call.integer(3) + map.back();
  map.pop_back();
  return x.view(call.sizes(), map);
}

Value flip(const Call& call) {
  const Value x = call.tensor(0);
  if (x.rank() == 0) return x;
  Shape map = index_of(x.sizes());
  for (const int dim : call.dims(1, x.rank())) map[dim] = x.size(dim) - 1 - map[dim];
  return x.view(x.sizes(), map);
}

Value rolled(Value x, const Shape& shifts, const Dims& dims) {
  decline_unless(shifts.size() == dims.size() && x.rank() > 0);
  Shape map = index_of(x.sizes());
  for (size_t k = 0; k < dims.size(); ++k) map[dims[k]] = mod(map[dims[k]] - shifts[k], x.size(dims[k]));
  return x.view(x.sizes(), map);
}

Value roll(const Call& call) {
  const Value x = call.tensor(0);
  const Dims dims = call.dims(2, x.rank());
  if (!dims.empty()) return rolled(x, call.integers(1), dims);
  return rolled(x.reshape({element_count(x.sizes())}), call.integers(1), {0}).reshape(x.sizes());
}

Value repeat(const Call& call) {
  const Value x = call.tensor(0);
  const Shape index = index_of(call.sizes());
  Shape map(index.end() - x.rank(), index.end());
  for (int dim = 0; dim < x.rank(); ++dim) map[dim] = mod(map[dim], x.size(dim));
  return x.view(call.sizes(), map);
}

/// Lets `rearrange` turn the result's channel, row and column into the operand's.
auto shuffle_pixels(void (*rearrange)(Expr& channel, Expr& row, Expr& column, const Expr& factor)) {
  return [=](const Call& call) {
    Shape map = index_of(call.sizes());
    rearrange(map.end()[-3], map.end()[-2], map.end()[-1], call.integer(1));
    return call.tensor(0).view(call.sizes(), map);
  };
}

void from_channels(Expr& channel, Expr& row, Expr& column, const Expr& factor) {
  channel = (channel * factor + mod(row, factor)) * factor + mod(column, factor);
  row = floor_div(row, factor);
  column = floor_div(column, factor);
}

void from_pixels(Expr& channel, Expr& row, Expr& column, const Expr& factor) {
  row = row * factor + mod(floor_div(channel, factor), factor);
  column = column * factor + mod(channel, factor);
  channel = floor_div(channel, factor * factor);
}

Value channel_shuffle(const Call& call) {
  const Expr groups = call.integer(1);
  Shape map = index_of(call.sizes());
  map[1] = mod(map[1], groups) * floor_div(call.sizes()[1], groups) + floor_div(map[1], groups);
  return call.tensor(0).view(call.sizes(), map);
}

/// The strides address the whole storage, not just the elements of the operand.
Value as_strided(const Call& call) {
  const Tensor& self = call.traced(0);
  const Value base = call.value_of(self.base);
  for (const Expr& stride : call.integers(2)) base.require_at_most(0, stride, "a stride is negative");
  const int64_t width = byte_size(call.dtype());
  const Expr start = call.has(3) ? call.integer(3) : self.meta.layout.offset;
  const std::optional<Expr> base_start = exact_div(self.base_layout.offset * byte_size(base.dtype()), width);
  if (!base_start) throw Declined();
  const Expr first = (start - *base_start) * width;
  const Expr end = first + span_of(call.sizes(), call.integers(2)) * width;
  const Expr room = span_of(base.sizes(), self.base_layout.strides) * byte_size(base.dtype());
  // Only ATen knows how much storage lies around an input.
  decline_unless(!base.graph()[base.id()].is<op::Input>() || (known_at_most(0, first) && known_at_most(end, room)));
  base.require_at_most(max(-first, end - room), 0, "the view is out of bounds");
  // Reading memory keeps a later write from being made in place, which matters where the view is a small part.
  const bool is_small = kSmallPart * element_count(call.sizes()).hint() <= element_count(base.sizes()).hint();
  if (is_small && base.dtype() == call.dtype() && is_dense(base.sizes(), self.base_layout.strides) &&
      !is_empty(call.sizes()) && known_at_most(0, first) && known_at_most(end, room)) {
    const Expr address = start - *base_start + dot(index_of(call.sizes()), call.integers(2));
    return base.view(call.sizes(), index_at_address(address, base.sizes(), self.base_layout.strides));
  }
  const op::Reinterpret how{self.base_layout.strides, {call.integers(2), start - *base_start}};
  return base.with(base.graph().reinterpret(base.id(), call.dtype(), call.sizes(), how));
}

/// If `x` is a tensor of this dtype that was viewed as another and then written in parts, the same writes to that
/// tensor itself. Those can be made in place. `budget` bounds the nodes that are visited.
std::optional<Value> as_writes_to_original(Value x, DType dtype, int& budget) {
  if (--budget < 0) return {};
  const Node node = x.graph()[x.id()];
  const auto original = [&](ValueId id) { return as_writes_to_original(x.with(id), dtype, budget); };
  if (node.applies(ScalarOp::Bitcast))
    return x.with(node.operands[0]).dtype() == dtype ? std::optional(x.with(node.operands[0])) : std::nullopt;
  if (node.is<op::Cat>()) {
    // A small piece that was written as this dtype does not make that the tensor's own.
    const ValueId largest = largest_piece(x.graph().graph(), node);
    const std::optional<Value> most = original(largest);
    if (!most) return {};
    std::vector<ValueId> pieces;
    for (const ValueId piece : node.operands) {
      const std::optional<Value> kept = piece == largest ? most : original(piece);
      pieces.push_back((kept ? *kept : x.with(piece).bitcast(dtype)).id());
    }
    return x.with(x.graph().cat(pieces, node.as<op::Cat>()->dim));
  }
  const std::optional<Value> base =
      node.is<op::View>() || node.is<op::Scatter>() ? original(node.operands[0]) : std::nullopt;
  if (!base) return {};
  if (node.is<op::View>()) return base->view(node.sizes, node.as<op::View>()->map);
  const Node updates = x.graph()[node.operands[1]];
  if (updates.as<op::Updates>()->combine) return {};
  return x.with(x.graph().scatter(base->id(), x.with(updates.operands[0]).bitcast(dtype).id(),
                                  {updates.operands.begin() + 1, updates.operands.end()},
                                  updates.as<op::Updates>()->where, {}));
}

Value view_as_dtype(const Call& call) {
  constexpr int kMostNodesOfWrites = 64;
  const Value x = call.tensor(0);
  if (x.dtype() == call.dtype()) return x;
  const bool has_bool = x.dtype() == DType::Bool || call.dtype() == DType::Bool;
  if (byte_size(x.dtype()) == byte_size(call.dtype()) && !has_bool) {
    int budget = kMostNodesOfWrites;
    const std::optional<Value> original = as_writes_to_original(x, call.dtype(), budget);
    return original ? *original : x.bitcast(call.dtype());
  }
  const op::Reinterpret how{contiguous_strides(x.sizes()), {contiguous_strides(call.sizes()), 0}};
  return x.with(x.graph().reinterpret(x.id(), call.dtype(), call.sizes(), how));
}

}  // namespace

Rules view_rules() {
  return {
      {"clone contiguous", clone},
      {"alias alias_copy detach detach_copy lift_fresh lift_fresh_copy expand expand_copy",
       [](const Call& call) { return call.tensor(0); }},
      {"view view_copy _unsafe_view reshape _reshape_alias _reshape_alias_copy _reshape_copy",
       [](const Call& call) { return call.tensor(0).reshape(call.sizes()); }},
      {"squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims", squeeze},
      {"unsqueeze unsqueeze_copy", [](const Call& call) { return call.tensor(0).unsqueeze(call.dim(1, call.rank())); }},
      {"permute permute_copy", [](const Call& call) { return call.tensor(0).permute(call.dims(1, call.rank())); }},
      {"transpose.int transpose_copy.int", transpose},
      {"t t_copy", [](const Call& call) { return transposed(call.tensor(0), 0, 1); }},
      {"slice.Tensor slice_copy.Tensor", slice},
      {"narrow_copy", narrow},
      {"select.int select_copy.int", select},
      {"split.Tensor split_copy.Tensor unsafe_split.Tensor split_with_sizes split_with_sizes_copy "
       "unsafe_split_with_sizes",
       split},
      {"unbind.int unbind_copy.int", unbind},
      {"diagonal diagonal_copy", diagonal},
      {"unfold unfold_copy", unfold},
      {"flip", flip},
      {"roll", roll},
      {"repeat", repeat},
      {"pixel_shuffle", shuffle_pixels(from_channels)},
      {"pixel_unshuffle", shuffle_pixels(from_pixels)},
      {"channel_shuffle", channel_shuffle},
      {"as_strided as_strided_copy", as_strided},
      {"view.dtype view_copy.dtype", view_as_dtype},
  };
}

}  // namespace fusile::aten
