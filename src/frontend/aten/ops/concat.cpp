// Operators that put a tensor together from pieces: cat, pads, and the functional forms of writing through a view.

#include <utility>

#include "frontend/aten/ops/indexing.h"
#include "frontend/aten/ops/positions.h"
#include "frontend/aten/rules.h"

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
    const Expr kept = call.sizes()[dim] - before - after;
    decline_unless(kept.range().max >= 0);
    x = padded(x.slice(dim, before - pads[pair], kept), dim, before, after, fill);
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

/// Whether to send each element of `part` to its place in `x`, and not have each element of `x` choose between the two.
/// Choosing fuses with what makes and reads `x`, but is a pass over all of it, and a slow one if it divides positions.
bool is_better_scattered(const Call& call, Value x, Value part, bool choice_divides) {
  constexpr int64_t kTinyPart = 256;
  constexpr int64_t kManyElements = 1 << 14;
  constexpr int kMaxChoices = 3;
  const int64_t elements = element_count(x.sizes()).hint();
  if (elements < std::max(kManyElements, kSmallPart * element_count(part.sizes()).hint()) ||
      call.settings().deterministic)
    return false;
  if (choice_divides && !x.literal() && elements >= kTinyPart * element_count(part.sizes()).hint()) return true;
  const Graph& graph = x.graph().graph();
  ValueId old = base_of(graph, x.id());
  for (int choices = 0; element_count(graph[old].sizes) == element_count(x.sizes()); ++choices) {
    const Node& node = graph[old];
    if (choices == kMaxChoices || node.is<op::Scatter>()) return true;
    if (!node.applies(ScalarOp::Select) && !node.is<op::Cat>()) break;
    old = base_of(graph, node.is<op::Cat>() ? largest_piece(graph, node) : node.operands[2]);
  }
  const Node& node = graph[x.id()];
  return node.is<op::Result>() || node.is<op::Scatter>() || (node.is<op::Input>() && call.traced(0).views_input);
}

/// `x` with each element of `part` written at the index that `map` gives for it.
Value scattered(const Call& call, Value x, Value part, Shape map, const Dims& dims) {
  Selection selection{{}, {std::move(map), dims, false}};
  for (const int dim : dims)
    selection.indices.push_back(call.iota(std::exchange(selection.where.map[dim], 0), part.sizes()));
  return put(call, x, selection, part);
}

/// Writes `part` over the view of `x` that the arguments from 2 on describe.
using Write = Value (*)(const Call& call, Value x, Value part);

auto into_operand(Write write) {
  return [=](const Call& call) { return write(call, call.tensor(0), call.operand(1)); };
}

/// The gradient of a view.
auto into_zeros(Write write) {
  return [=](const Call& call) { return write(call, call.full(0.0, call.dtype(), call.sizes()), call.tensor(0)); };
}

Value slice_scatter(const Call& call, Value x, Value part) {
  const int dim = call.dim(2, x.rank());
  const Expr start = min(slice_start(call, 3, x.size(dim)), x.size(dim));
  const Expr end =
      call.has(4) && call.integer(4) != Range().max ? min(slice_start(call, 4, x.size(dim)), x.size(dim)) : x.size(dim);
  const Expr step = call.integer(5);
  Shape sizes = x.sizes();
  sizes[dim] = ceil_div(max(end - start, 0), step);
  part.require_sizes(sizes);
  if (is_empty(part.sizes())) return x;
  if (step == 1) return spliced(x, part, dim, start);
  if (is_better_scattered(call, x, part, /*choice_divides=*/true)) {
    Shape map = index_of(sizes);
    map[dim] = start + step * map[dim];
    return scattered(call, x, part, map, {dim});
  }

  decline_unless(part.size(dim).range().min > 0);  // an element of it is read everywhere
  Shape map = index_of(x.sizes());
  const Expr distance = map[dim] - start;
  map[dim] = nearest_inside(floor_div(distance, step), part.size(dim));
  return where(call.narrow_iota(distance - map[dim] * step, x.sizes()) == 0, part.view(x.sizes(), map), x);
}

Value select_scatter(const Call& call, Value x, Value part) {
  decline_unless(x.rank() > 0);
  const int dim = call.dim(2, x.rank());
  Shape sizes = x.sizes();
  sizes.erase(sizes.begin() + dim);
  part.require_sizes(sizes);
  return spliced(x, part.unsqueeze(dim), dim, checked_position(x, dim, call.integer(3)));
}

Value diagonal_scatter(const Call& call, Value x, Value part) {
  const Expr offset = call.integer(2);
  const int rows = call.dim(3, x.rank());
  const int columns = call.dim(4, x.rank());
  const Shape index = index_of(x.sizes());
  Shape map;
  Shape sizes;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim == rows || dim == columns) continue;
    map.push_back(index[dim]);
    sizes.push_back(x.size(dim));
  }
  decline_unless(rows != columns);
  sizes.push_back(max(min(x.size(rows) - max(-offset, 0), x.size(columns) - max(offset, 0)), 0));
  part.require_sizes(sizes);
  if (is_empty(sizes)) return x;
  const Expr length = part.sizes().back();
  decline_unless(length.range().min > 0);  // an element of it is read everywhere
  if (is_better_scattered(call, x, part, /*choice_divides=*/false)) {
    const Dims both{std::min(rows, columns), std::max(rows, columns)};
    return scattered(call, x, part, diagonal_map(part.sizes(), rows, columns, offset), both);
  }
  map.push_back(nearest_inside(index[rows] - max(-offset, 0), length));
  return where(call.narrow_iota(index[columns] - index[rows] - offset, x.sizes()) == 0, part.view(x.sizes(), map), x);
}

/// Each element looks for its own address in the view, from the largest stride down. So the view must not overlap
/// itself, and `x` must fill its storage.
Value as_strided_scatter(const Call& call, Value x, Value part) {
  const Tensor& self = call.traced(0);
  decline_unless(self.meta.layout.offset == 0 && is_dense(x.sizes(), self.meta.layout.strides) &&
                 element_count(call.value_of(self.base).sizes()) == element_count(x.sizes()));
  const Shape strides = call.integers(3);
  decline_unless(strides.size() == call.integers(2).size());
  for (const Expr& stride : strides) x.require_at_most(0, stride, "a stride is negative");
  if (is_empty(part.sizes())) return x;
  part.require_sizes(call.integers(2));
  const Expr start = call.has(4) ? call.integer(4) : 0;
  decline_unless(known_at_most(0, start));
  x.require_at_most(start + span_of(part.sizes(), strides), element_count(x.sizes()), "the view is out of bounds");
  Shape inner_sizes = part.sizes();
  Shape map(part.rank());
  Expr rest = dot(index_of(x.sizes()), self.meta.layout.strides) - start;
  for (const int dim : stride_order(strides)) {
    if (std::exchange(inner_sizes[dim], 1) == 1) continue;
    decline_unless(part.size(dim).range().min > 0 && known_at_most(span_of(inner_sizes, strides), strides[dim]));
    map[dim] = nearest_inside(floor_div(rest, strides[dim]), part.size(dim));
    rest = rest - map[dim] * strides[dim];
  }
  if (is_better_scattered(call, x, part, /*choice_divides=*/true)) {
    const Expr address = start + dot(index_of(part.sizes()), strides);
    return scattered(call, x, part, index_at_address(address, x.sizes(), self.meta.layout.strides),
                     dim_range(0, x.rank()));
  }
  return where(call.narrow_iota(rest, x.sizes()) == 0, part.view(x.sizes(), map), x);
}

}  // namespace

Rules concat_rules() {
  return {
      {"cat", concatenate},
      {"stack", stack},
      {"constant_pad_nd", pad_with_constant},
      {"reflection_pad1d reflection_pad2d reflection_pad3d", pad_with_elements(reflected_inside)},
      {"replication_pad1d replication_pad2d replication_pad3d", pad_with_elements(nearest_inside)},
      {"slice_scatter", into_operand(slice_scatter)},
      {"select_scatter", into_operand(select_scatter)},
      {"diagonal_scatter", into_operand(diagonal_scatter)},
      {"as_strided_scatter", into_operand(as_strided_scatter)},
      {"slice_backward", into_zeros(slice_scatter)},
      {"select_backward", into_zeros(select_scatter)},
      {"diagonal_backward", into_zeros(diagonal_scatter)},
  };
}

}  // namespace fusile::aten
