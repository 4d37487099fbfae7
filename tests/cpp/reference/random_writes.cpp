#include <algorithm>
#include <utility>

#include "reference/generator.h"

namespace fusile::reference {

ValueId Generator::scanned(ValueId value) {
  const int dim = dice_.below(sizes(value).size());
  // The reference takes time quadratic in the length.
  if (dtype(value) == DType::Bool || sizes(value)[dim].hint() > 150) return value;
  return builder_.scan(dice_.pick({ScalarOp::Add, ScalarOp::Add, ScalarOp::Min, ScalarOp::Max}), value, dim);
}

ValueId Generator::scattered(ValueId value) {
  const std::optional<Selection> selection = any_selection(value);
  if (!selection) return value;
  const Shape result = sizes(selection->indices[0]);
  // On a GPU, which of two updates to one element comes last is unspecified.
  const bool combines = byte_size(dtype(value)) >= 4 && dice_.one_in(2);
  const ValueId values = combines || device_.kind == Device::Kind::Cpu
                             ? partner(result, dtype(value))
                             : builder_.constant(int64_t{1}, dtype(value), device_, result);
  const auto combine = combines ? std::optional(dice_.pick({ScalarOp::Add, ScalarOp::Max})) : std::nullopt;
  return builder_.scatter(value, values, selection->indices, selection->where, combine);
}

ValueId Generator::edited(ValueId value) {
  const Shape whole = sizes(value);
  if (whole.empty() || dice_.one_in(5))
    return dice_.one_in(2) ? partner(value) : widened(value, &Generator::arithmetic);
  if (dice_.one_in(4)) return scattered(value);
  if (dice_.one_in(5)) {
    const std::vector<int> order = dice_.permutation(whole.size());
    std::vector<int> back(order.size());
    for (int dim = 0; dim < order.size(); ++dim) back[order[dim]] = dim;
    return builder_.permute(edited(builder_.permute(value, order)), back);
  }
  const int dim = dice_.below(whole.size());
  const Expr start = floor_div(whole[dim], 3);
  const Expr end = dice_.one_in(2) ? whole[dim] : floor_div(whole[dim] * 2, 3);
  std::vector pieces{builder_.slice(value, dim, 0, start), edited(builder_.slice(value, dim, start, end - start)),
                     builder_.slice(value, dim, end, whole[dim] - end)};
  if (dice_.one_in(6)) std::swap(pieces[0], pieces[1]);
  values_.push_back(builder_.cat(pieces, dim));
  return values_.back();
}

void Generator::add_local_edits() {
  ValueId value = dice_.pick(values_);
  for (int edits = dice_.between(2, 9); edits > 0 && !sizes(value).empty(); --edits) {
    const Shape whole = sizes(value);
    const int dim = dice_.one_in(4) ? dice_.below(whole.size()) : 0;
    const Expr start = floor_div(whole[dim] * (edits - 1), 9);
    const Expr end = floor_div(whole[dim] * (edits + (dice_.one_in(6) && edits < 9 ? 1 : 0)), 9);
    const ValueId old_part = builder_.slice(value, dim, start, end - start);
    const ValueId part = dice_.one_in(3) ? edited(old_part) : fresh(Shape(sizes(old_part)), dtype(value));
    const ValueId before = value;
    value = builder_.cat(
        {builder_.slice(before, dim, 0, start), part, builder_.slice(before, dim, end, whole[dim] - end)}, dim);
    if (dice_.one_in(6)) value = edited(value);
    if (dice_.one_in(6)) add_output(dice_.one_in(4) ? before : step(dice_.one_in(4) ? before : value));
  }
  add_output(dice_.one_in(2) ? value : step(value));
}

void Generator::add_mutation() {
  const ValueId input = dice_.pick(inputs_);
  if (std::ranges::count(builder_.signature().mutations, input, &GraphSignature::Mutation::input) > 0) return;
  ValueId value = input;
  for (int edits = dice_.between(1, 3); edits > 0; --edits) {
    const ValueId before = std::exchange(value, edited(value));
    if (dice_.one_in(3)) add_output(step(dice_.one_in(4) ? before : value));
  }
  builder_.signature().mutations.push_back({input, value});
  if (dice_.one_in(4)) add_output(value);
}

}  // namespace fusile::reference
