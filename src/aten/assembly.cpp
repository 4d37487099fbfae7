// Operators that put a tensor together from pieces: cat, pads, and the functional forms of writing through a view.

#include "aten/positions.h"
#include "aten/rules.h"

namespace fusile::aten {
namespace {

/// Empty pieces go: eager accepts one of sizes (0,) beside pieces of any rank.
Values pieces_of(const Call& call) {
  Values pieces;
  for (const std::optional<Value>& piece : call.tensors(0)) {
    if (piece && !is_empty(piece->sizes())) pieces.push_back(piece->to(call.dtype()));
  }
  return pieces;
}

Value concatenate(const Call& call) {
  const Values pieces = pieces_of(call);
  return pieces.empty() ? call.full(0.0, call.dtype()) : cat(pieces, call.dim(1, call.rank()));
}

Value stack(const Call& call) {
  const int dim = call.dim(1, call.rank());
  Values pieces = pieces_of(call);
  for (Value& piece : pieces) piece = piece.unsqueeze(dim);
  return cat(pieces, dim);
}

/// Pads come in pairs, before and after, from the last dimension backwards. A negative one crops.
Value pad_with_constant(const Call& call) {
  Value x = call.tensor(0);
  const Shape pads = call.integers(1);
  const Value fill = call.checked_operand(2);
  for (int pair = 0, dim = x.rank() - 1; pair < std::ssize(pads); pair += 2, --dim) {
    const Expr before = max(pads[pair], 0);
    const Expr after = max(pads[pair + 1], 0);
    const auto filler = [&](const Expr& length) {
      Shape sizes = x.sizes();
      sizes[dim] = length;
      return fill.broadcast(sizes);
    };
    const Expr kept = call.sizes()[dim] - before - after;
    decline_unless(kept.range().max >= 0);
    x = cat({filler(before), x.slice(dim, before - pads[pair], kept), filler(after)}, dim);
  }
  return x;
}

/// `inside` maps a position that may lie outside a dimension to the one that is read.
auto pad_with_elements(Expr (*inside)(const Expr& position, const Expr& size)) {
  return [=](const Call& call) {
    const Value x = call.tensor(0);
    const Shape pads = call.integers(1);
    Shape map = index_of(call.sizes());
    for (int pair = 0, dim = x.rank() - 1; pair < std::ssize(pads); pair += 2, --dim) {
      map[dim] = inside(map[dim] - pads[pair], x.size(dim));
    }
    return x.view(call.sizes(), map);
  };
}

Expr reflected_inside(const Expr& position, const Expr& size) {
  return min(max(position, -position), 2 * (size - 1) - position);
}

/// `x` with `part` in place of the run of elements that begins at `start`.
Value spliced(Value x, Value part, int dim, const Expr& start) {
  const Expr end = start + part.size(dim);
  return cat({x.slice(dim, 0, start), part, x.slice(dim, end, x.size(dim) - end)}, dim);
}

Value slice_scatter(const Call& call) {
  const Value x = call.tensor(0);
  const Value part = call.operand(1);
  if (is_empty(part.sizes())) return x;
  const int dim = call.dim(2, x.rank());
  const Expr start = min(slice_start(call, 3, x.size(dim)), x.size(dim));
  const Expr step = call.integer(5);
  if (step == 1) return spliced(x, part, dim, start);

  decline_unless(part.size(dim).range().min > 0);  // an element of it is read everywhere
  Shape map = index_of(x.sizes());
  const Expr distance = map[dim] - start;
  map[dim] = nearest_inside(floor_div(distance, step), part.size(dim));
  return where(call.narrow_iota(distance - map[dim] * step, x.sizes()) == 0, part.view(x.sizes(), map), x);
}

Value select_scatter(const Call& call) {
  const Value x = call.tensor(0);
  const int dim = call.dim(2, x.rank());
  return spliced(x, call.operand(1).unsqueeze(dim), dim, from_front(call.integer(3), x.size(dim)));
}

Value diagonal_scatter(const Call& call) {
  const Value x = call.tensor(0);
  const Value part = call.operand(1);
  if (is_empty(part.sizes())) return x;
  const Expr length = part.sizes().back();
  decline_unless(length.range().min > 0);  // an element of it is read everywhere
  const Expr offset = call.integer(2);
  const int rows = call.dim(3, x.rank());
  const int columns = call.dim(4, x.rank());
  const Shape index = index_of(x.sizes());
  Shape map;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim != rows && dim != columns) map.push_back(index[dim]);
  }
  map.push_back(nearest_inside(index[rows] - max(-offset, 0), length));
  return where(call.narrow_iota(index[columns] - index[rows] - offset, x.sizes()) == 0, part.view(x.sizes(), map), x);
}

}  // namespace

Rules assembly_rules() {
  return {
      {"cat", concatenate},
      {"stack", stack},
      {"constant_pad_nd", pad_with_constant},
      {"reflection_pad1d reflection_pad2d reflection_pad3d", pad_with_elements(reflected_inside)},
      {"replication_pad1d replication_pad2d replication_pad3d", pad_with_elements(nearest_inside)},
      {"slice_scatter", slice_scatter},
      {"select_scatter", select_scatter},
      {"diagonal_scatter", diagonal_scatter},
  };
}

}  // namespace fusile::aten
