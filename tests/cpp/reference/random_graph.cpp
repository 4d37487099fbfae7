#include "reference/random_graph.h"

#include <algorithm>
#include <utility>

#include "reference/generator.h"

// No expression here rolls the dice in two of its arguments, whose order differs between compilers.
namespace fusile::reference {
namespace {

using enum ScalarOp;

bool broadcasts_to(const Shape& from, const Shape& to) {
  const auto fits = [](const Expr& small, const Expr& large) { return small == 1 || small == large; };
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(), fits);
}

}  // namespace

RandomGraph random_graph(uint64_t seed, Device device, std::vector<IdentityCall> calls, bool has_products) {
  return Generator(seed, device, std::move(calls), has_products).generate();
}

RandomGraph Generator::generate() && {
  is_symbolic_ = dice_.one_in(3);
  const Shape first = any_sizes();
  new_input(first, any_dtype());
  ValueId last = inputs_[0];
  for (int steps = dice_.between(1, dice_.one_in(5) ? 30 : 12); steps > 0; --steps) {
    const bool branches = dice_.one_in(5);
    if (branches && dice_.one_in(2)) add_output(last);
    last = step(branches ? dice_.pick(values_) : last);
    values_.push_back(last);
  }
  add_output(last);
  while (dice_.one_in(3)) add_output(dice_.pick(values_));
  while (dice_.one_in(4)) add_mutation();
  if (dice_.one_in(10)) {
    const ValueId input = dice_.pick(inputs_);
    const auto& mutations = builder_.signature().mutations;
    if (std::ranges::count(mutations, input, &GraphSignature::Mutation::input) == 0) {
      add_views(input, Shape(builder_[input].as<op::Input>()->strides), input);
    }
  }
  if (dice_.one_in(5)) add_local_edits();
  Graph graph = std::move(builder_).finish();
  return {dice_.one_in(6) ? twice(std::move(graph)) : std::move(graph), std::move(symbols_)};
}

Graph twice(Graph graph) {
  const Graph first = graph;
  const auto inputs = static_cast<int>(std::ranges::count_if(first.nodes, &Node::is<op::Input>));
  for (Node node : first.nodes) {
    if (auto* input = std::get_if<op::Input>(&node.op)) input->position += inputs;
    for (ValueId& operand : node.operands) operand += first.size();
    graph.nodes.push_back(std::move(node));
  }
  for (GraphSignature::Output output : first.signature.outputs) {
    output.value += first.size();
    output.storage += std::ranges::max(first.signature.outputs, {}, &GraphSignature::Output::storage).storage + 1;
    if (output.input) *output.input += first.size();
    graph.signature.outputs.push_back(std::move(output));
  }
  for (const auto [input, value] : first.signature.mutations)
    graph.signature.mutations.push_back({input + first.size(), value + first.size()});
  return graph;
}

ValueId Generator::step(ValueId value) {
  if (!calls_.empty() && dice_.one_in(16)) return called(value);
  const int roll = dice_.below(has_products_ ? 140 : 108);
  if (roll < 30) return widened(value, &Generator::arithmetic);
  if (roll < 35) return widened(value, &Generator::selection);
  if (roll < 40) return conversion(value);
  if (sizes(value).empty()) return expanded(value);
  if (roll < 57) return widened(value, &Generator::reduction);
  if (roll < 72) return strided_view(value);
  if (roll < 76) return remapped(value);
  if (roll < 85) return reshaped(value);
  if (roll < 93) return concatenated(value);
  if (roll < 98) return gathered(value);
  if (roll < 100) return reinterpreted(value);
  if (roll < 104) return widened(value, &Generator::scanned);
  return roll < 108 ? scattered(value) : multiplied(value);
}

DType Generator::any_dtype() {
  return dice_.one_in(2) ? DType::Float32 : static_cast<DType>(dice_.below(static_cast<int>(DType::Float64) + 1));
}

Expr Generator::any_size(int64_t room) {
  const int64_t wanted = dice_.one_in(2) ? dice_.pick({1, 2, 3, 4, 5, 6, 7, 8, 12})
                                         : dice_.pick({16, 17, 24, 31, 32, 33, 64, 67, 96, 130, 256, 1030, 4100});
  const int64_t size = std::clamp<int64_t>(room, 1, wanted);
  if (!is_symbolic_ || size == 1 || dice_.one_in(2)) return dice_.one_in(150) ? 0 : size;
  if (!symbols_.empty() && dice_.one_in(3) && symbols_.back().hint() <= room) return symbols_.back();
  // PyTorch makes constants of the sizes 0 and 1, unless they depend on data.
  const Range range{.min = dice_.one_in(4) ? 0 : 2};
  return symbols_.emplace_back(Expr::size(static_cast<int>(symbols_.size()), range, size));
}

Shape Generator::any_sizes() {
  Shape result(dice_.pick({0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5}));
  int64_t room = kMaxElements / dice_.pick({1, 4, 16});
  for (const int dim : dice_.permutation(result.size())) {
    result[dim] = any_size(room);
    room /= std::max<int64_t>(result[dim].hint(), 1);
  }
  return result;
}

Shape Generator::any_strides(const Shape& sizes) {
  Shape padded = sizes;
  if (!sizes.empty() && dice_.one_in(6)) {
    const int gap = dice_.between(1, 8);
    padded[dice_.below(sizes.size())] += gap;
  }
  Shape strides = dice_.one_in(3) ? dense_strides(padded, dice_.permutation(sizes.size())) : contiguous_strides(padded);
  if (dice_.one_in(15)) std::ranges::for_each(strides, [](Expr& stride) { stride *= 2; });
  return strides;
}

ValueId Generator::new_input(const Shape& sizes, DType dtype) {
  const ValueId input = builder_.input(static_cast<int>(inputs_.size()), dtype, device_, sizes, any_strides(sizes));
  inputs_.push_back(input);
  values_.push_back(input);
  return input;
}

ValueId Generator::fresh(const Shape& sizes, DType dtype) {
  if (dice_.one_in(6)) return builder_.constant(dice_.between(0, 12) / 4.0, dtype, device_, sizes);
  if (dice_.one_in(8)) {
    Expr ramp = symbols_.empty() ? 3 : symbols_[0];
    for (const Expr& variable : index_variables(Role::Dim, sizes)) ramp += variable * dice_.between(-1, 2);
    return builder_.cast(builder_.iota(dice_.one_in(2) ? mod(ramp, 5) : ramp, device_, sizes), dtype);
  }
  Shape stored = sizes;
  if (dice_.one_in(3)) std::ranges::for_each(stored, [&](Expr& size) { size = dice_.one_in(2) ? 1 : size; });
  const DType stored_dtype = is_float(dtype) && dice_.one_in(4) ? any_dtype() : dtype;
  return builder_.broadcast(builder_.cast(new_input(stored, stored_dtype), dtype), sizes);
}

ValueId Generator::partner(const Shape& wanted, DType wanted_dtype) {
  const Expr count = element_count(wanted);
  for (int attempt = dice_.below(4); attempt > 0; --attempt) {
    const ValueId value = dice_.pick(values_);
    if (is_float(dtype(value)) && is_integer(wanted_dtype)) continue;  // often out of range, and so unspecified
    if (broadcasts_to(sizes(value), wanted)) return builder_.broadcast(builder_.cast(value, wanted_dtype), wanted);
    if (element_count(sizes(value)) == count) return builder_.reshape(builder_.cast(value, wanted_dtype), wanted);
  }
  return fresh(wanted, wanted_dtype);
}

ValueId Generator::with_constant(ScalarOp op, ValueId value, int64_t constant) {
  return builder_.apply(op, {value, builder_.constant(constant, dtype(value), device_, sizes(value))});
}

ValueId Generator::widened(ValueId value, ValueId (Generator::*compute)(ValueId)) {
  if (!is_half(dtype(value))) return (this->*compute)(value);
  const ValueId result = (this->*compute)(builder_.cast(value, DType::Float32));
  return builder_.cast(result, dtype(value));
}

ValueId Generator::arithmetic(ValueId value) {
  if (is_float(dtype(value))) return float_arithmetic(value);
  if (is_integer(dtype(value))) return integer_arithmetic(value);
  const ScalarOp op = dice_.pick({Not, And, Or, Xor, Eq, Ne, Lt, Le});
  return op == Not ? builder_.apply(op, {value}) : builder_.apply(op, {value, partner(value)});
}

ValueId Generator::float_arithmetic(ValueId value) {
  ScalarOp op = dice_.pick({Add, Add, Add, Sub, Sub, Mul, Mul, Mul, Div, Min, Max, Fma, Neg, Abs, Exp, Tanh, Sigmoid});
  if (dice_.one_in(6)) op = static_cast<ScalarOp>(dice_.between(static_cast<int>(Sqrt), static_cast<int>(Atan2)));
  if (dice_.one_in(50)) op = Rem;
  // Half the elements would otherwise be NaN.
  const bool needs_positive = op == Sqrt || op == Rsqrt || op == Pow || (op >= Log && op <= Log1p);
  std::vector<ValueId> operands{needs_positive && !dice_.one_in(4) ? builder_.apply(Abs, {value}) : value};
  while (std::ssize(operands) < info(op).arity) operands.push_back(partner(value));
  if (dice_.one_in(3)) std::swap(operands.front(), operands.back());
  return builder_.apply(op, operands);
}

ValueId Generator::integer_arithmetic(ValueId value) {
  const ScalarOp op = dice_.pick({Add, Add, Sub, Mul, Div, Rem, Min, Max, Neg, Abs, Not, And, Or, Xor, Shl, Shr});
  if (info(op).arity == 1) return builder_.apply(op, {value});
  ValueId other = partner(value);
  if (op == Div || op == Rem) other = with_constant(Or, other, 1);
  if (op == Shl || op == Shr) other = with_constant(And, other, 8 * byte_size(dtype(value)) - 1);
  return builder_.apply(op, {value, other});
}

ValueId Generator::selection(ValueId value) {
  const ScalarOp comparison = dice_.pick({Eq, Ne, Lt, Lt, Le, Le});
  const ValueId condition =
      dice_.one_in(3) ? partner(sizes(value), DType::Bool) : builder_.apply(comparison, {value, partner(value)});
  values_.push_back(condition);
  return builder_.apply(Select, {condition, value, partner(value)});
}

ValueId Generator::conversion(ValueId value) {
  const DType from = dtype(value);
  const DType to = any_dtype();
  if (byte_size(from) == byte_size(to) && from != DType::Bool && to != DType::Bool && dice_.one_in(2)) {
    return builder_.bitcast(value, to);
  }
  return builder_.cast(value, to);
}

ValueId Generator::reduction(ValueId value) {
  const Shape whole = sizes(value);
  std::vector<int> dims = dice_.permutation(whole.size());
  dims.resize(dice_.one_in(2) ? 1 : 1 + dice_.below(dims.size()));
  if (dice_.one_in(3)) dims = {static_cast<int>(whole.size()) - 1};
  // Reducing again along the same dimensions makes the likes of softmax and layer norm.
  while (true) {
    const bool is_bool = dtype(value) == DType::Bool;
    const ScalarOp combine = is_bool ? dice_.pick({And, Or}) : dice_.pick({Add, Add, Add, Add, Max, Max, Min, Mul});
    ValueId reduced = builder_.reduce(combine, value, dims);
    if (dice_.one_in(3)) reduced = arithmetic(reduced);
    if (dice_.one_in(2)) return reduced;
    values_.push_back(reduced);
    value = builder_.apply(is_bool ? Xor : dice_.pick({Sub, Sub, Mul}), {value, builder_.broadcast(reduced, whole)});
    if (dice_.one_in(2)) value = arithmetic(value);
    if (dice_.one_in(2)) return value;
    values_.push_back(value);
  }
}

/// The padding keeps the filters within an image of any size but 0.
ValueId Generator::convolved(ValueId image) {
  Shape result = sizes(image);
  if (std::ranges::any_of(result, [](const Expr& size) { return !known_less(0, size) || !size.operands().empty(); }))
    return image;
  const bool is_depthwise = result[1].constant() && dice_.one_in(2);
  op::Dot::Window window{.groups = is_depthwise ? result[1] : 1};
  if (!is_depthwise) result[1] = any_size(room(image));
  Shape filters{result[1], is_depthwise ? 1 : sizes(image)[1]};
  for (size_t dim = 2; dim < result.size(); ++dim) {
    const int64_t taps = dice_.between(1, 3);
    const int64_t stride = dice_.pick({1, 1, 2});
    const int64_t dilation = dice_.pick({1, 1, 2});
    const int64_t reach = dilation * (taps - 1);
    const int64_t padding = known_less(reach, result[dim]) && dice_.one_in(2) ? 0 : divide_up(reach, 2);
    filters.emplace_back(taps);
    window.strides.emplace_back(stride);
    window.dilation.emplace_back(dilation);
    window.padding.emplace_back(padding);
    result[dim] = floor_div(result[dim] + 2 * padding - reach - 1, stride) + 1;
  }
  const ValueId other = partner(filters, dtype(image));
  return builder_.add({op::Dot{window}, dtype(image), device_, result, {image, other}});
}

ValueId Generator::multiplied(ValueId value) {
  const bool has_bytes = is_integer(dtype(value)) && device_ == kHost;
  if (!is_float(dtype(value)))
    value = builder_.cast(value, has_bytes ? dice_.pick({DType::Int8, DType::UInt8}) : DType::Float32);
  if (!has_bytes && sizes(value).size() > 2 && sizes(value).size() < 6 && dice_.one_in(2)) return convolved(value);
  if (sizes(value).size() == 1) value = builder_.reshape(value, {1, sizes(value)[0]});
  Shape result = sizes(value);
  Shape right = result;
  right[right.size() - 2] = result.back();
  right.back() = result.back() = any_size(4 * room(value));
  const DType wide = has_bytes ? DType::Int32 : dtype(value);
  const ValueId other = builder_.cast(partner(right, has_bytes ? DType::Int8 : wide), wide);
  return builder_.add({op::Dot{}, wide, device_, result, {builder_.cast(value, wide), other}});
}

}  // namespace fusile::reference
