#include <algorithm>

#include "reference/evaluator.h"
#include "reference/generator.h"

namespace fusile::reference {

/// By what factor a value may grow.
int64_t Generator::room(ValueId value) const {
  return kMaxElements / std::max<int64_t>(element_count(sizes(value)).hint(), 1);
}

ValueId Generator::strided_view(ValueId value) {
  const int roll = dice_.below(10);
  if (sizes(value).empty() || roll == 0) return expanded(value);
  if (roll == 1) return windowed(value);
  return roll < 6 ? builder_.permute(value, dice_.permutation(sizes(value).size())) : sliced(value);
}

ValueId Generator::sliced(ValueId value) {
  const int dim = dice_.below(sizes(value).size());
  const Expr size = sizes(value)[dim];
  const Expr start = dice_.one_in(3) ? floor_div(size, 2) : min(dice_.below(3), floor_div(size, 2));
  const Expr length = dice_.one_in(3) ? min(dice_.between(1, 9), size - start) : size - start;
  const int stride = dice_.pick({1, 1, 1, 2, 3});
  return builder_.slice(value, dim, start, ceil_div(length, stride), stride);
}

ValueId Generator::expanded(ValueId value) {
  Shape result = sizes(value);
  if (result.size() >= 5) return value;
  const int dim = dice_.below(result.size() + 1);
  result.insert(result.begin() + dim, any_size(room(value)));
  Shape map = index_variables(Role::Dim, result);
  map.erase(map.begin() + dim);
  return builder_.view(value, result, map);
}

/// Overlapping windows, as `unfold` makes.
ValueId Generator::windowed(ValueId value) {
  Shape result = sizes(value);
  const int dim = dice_.below(result.size());
  const int width = dice_.between(2, 3);
  if (room(value) < width || !known_at_most(width, result[dim])) return value;
  const int stride = dice_.between(1, 3);
  result[dim] = floor_div(result[dim] - width, stride) + 1;
  result.emplace_back(width);
  Shape map = index_variables(Role::Dim, result);
  map[dim] = map[dim] * stride + map.back();
  map.pop_back();
  return builder_.view(value, result, map);
}

/// A flip, a roll, a repeat, an upsampling or a replication pad.
ValueId Generator::remapped(ValueId value) {
  Shape result = sizes(value);
  const int dim = dice_.below(result.size());
  const Expr size = result[dim];
  const int kind = dice_.below(room(value) >= 3 && known_less(0, size) ? 5 : 2);
  if (kind >= 2) result[dim] = kind == 4 ? size + 2 : size * 2;
  Shape map = index_variables(Role::Dim, result);
  const Expr i = map[dim];
  map[dim] = Shape{size - 1 - i, mod(i + 3, size), mod(i, size), floor_div(i, 2), min(max(i - 1, 0), size - 1)}[kind];
  return builder_.view(value, result, map);
}

ValueId Generator::reshaped(ValueId value) {
  Shape result = sizes(value);
  for (int changes = dice_.between(1, 3); changes > 0; --changes) {
    const int dim = dice_.below(result.size());
    if (dim > 0 && !dice_.one_in(3)) {
      result[dim - 1] *= result[dim];
      result.erase(result.begin() + dim);
      continue;
    }
    const Expr factor = symbols_.empty() || dice_.one_in(2) ? dice_.pick({2, 2, 3, 4, 8}) : dice_.pick(symbols_);
    const std::optional<Expr> other = exact_div(result[dim], factor);
    if (!other || result.size() >= 5) continue;
    result[dim] = *other;
    result.insert(result.begin() + dim + dice_.below(2), factor);
  }
  return builder_.reshape(value, result);
}

ValueId Generator::concatenated(ValueId value) {
  if (room(value) < 2) return sliced(value);
  const int dim = dice_.below(sizes(value).size());
  const bool pads = dice_.one_in(3);
  std::vector<ValueId> pieces{value};
  for (int more = room(value) >= 12 && dice_.one_in(8) ? 11 : dice_.between(1, 2); more > 0; --more) {
    Shape piece_sizes = sizes(value);
    if (pads || dice_.one_in(2)) piece_sizes[dim] = any_size(std::clamp<int64_t>(piece_sizes[dim].hint(), 2, 16));
    const ValueId piece = pads ? builder_.constant(int64_t{dice_.below(3)}, dtype(value), device_, piece_sizes)
                               : partner(piece_sizes, dtype(value));
    pieces.insert(pieces.begin() + dice_.below(pieces.size() + 1), piece);
  }
  return builder_.cat(pieces, dim);
}

std::optional<Generator::Selection> Generator::any_selection(ValueId value) {
  const Shape source = sizes(value);
  op::Gather how{.dims = dice_.permutation(source.size()), .wraps = dice_.one_in(2)};
  how.dims.resize(source.size() > 1 && dice_.one_in(4) ? 2 : 1);
  std::ranges::sort(how.dims);
  if (!std::ranges::all_of(how.dims, [&](int dim) { return known_less(0, source[dim]); })) return {};

  Shape result = source;
  result[how.dims[0]] = any_size(room(value) * source[how.dims[0]].hint());
  how.map = index_variables(Role::Dim, result);
  // The indices vary along every dimension, as in `gather`, or along one, as in `embedding`.
  Shape varying = dice_.one_in(2) ? result : Shape(result.size(), 1);
  varying[how.dims[0]] = result[how.dims[0]];
  std::vector<ValueId> indices;
  for (const int dim : how.dims) {
    how.map[dim] = 0;
    ValueId index = partner(varying, DType::Int64);
    if (!how.wraps) index = with_constant(ScalarOp::And, index, 0xffffff);
    index = builder_.apply(ScalarOp::Rem, {index, builder_.iota(source[dim], device_, varying)});
    indices.push_back(builder_.broadcast(index, result));
  }
  return Selection{indices, how};
}

ValueId Generator::gathered(ValueId value) {
  const std::optional<Selection> selection = any_selection(value);
  return selection ? builder_.gather(value, selection->indices, selection->where) : value;
}

/// Reads the memory of a value as a matrix or a vector, perhaps of another dtype.
ValueId Generator::reinterpreted(ValueId value) {
  const DType from = dtype(value);
  const DType to = from == DType::Bool || dice_.one_in(2) ? from : dice_.pick({DType::Int16, DType::Int32});
  const Expr count = floor_div(element_count(sizes(value)) * byte_size(from), byte_size(to));
  // A tensor that ends at a fence starts at a multiple of the wider size only if its length is one.
  if (count.hint() > kMaxElements || !exact_div(element_count(sizes(value)) * byte_size(from), byte_size(to)))
    return value;
  const Shape strides = dense_strides(sizes(value), dice_.permutation(sizes(value).size()));
  if (dice_.one_in(2)) return builder_.reinterpret(value, to, {count}, {strides, {{1}, 0}});
  return builder_.reinterpret(value, to, {2, floor_div(count, 3)}, {strides, {{1, 3}, 1}});
}

ValueId Generator::called(ValueId value) {
  const auto [callee, aliases, has_effects] = dice_.pick(calls_);
  const Shape strides = any_strides(sizes(value));
  const op::Call call{.name = std::string(kIdentityCall),
                      .callee = callee,
                      .operand_strides = {strides},
                      .needs_exact_strides = aliases || dice_.one_in(2),
                      .has_effects = has_effects};
  const Shape result_strides = aliases || dice_.one_in(2) ? strides : contiguous_strides(sizes(value));
  return builder_.result(builder_.call(call, {value}), dtype(value), device_, sizes(value),
                         {0, result_strides, aliases});
}

}  // namespace fusile::reference
