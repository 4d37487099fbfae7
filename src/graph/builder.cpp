#include "graph/builder.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "graph/growth.h"
#include "support/error.h"
#include "support/floating_point.h"

namespace fusile {
namespace {

/// Views are composed into one only while its map stays this small.
constexpr int kMaxViewGrowth = kMaxIndexGrowth / 4;

/// Devices disagree about a float that is out of an integer's range, so such a cast is left to the kernel.
bool casts_alike_everywhere(const Scalar& value, DType dtype) {
  const auto* number = std::get_if<double>(&value);
  return number == nullptr || !is_integer(dtype) ||
         static_cast<double>(std::get<int64_t>(convert(value, dtype))) == std::trunc(*number);
}

/// The result, if the operands are float constants and every device computes the same from them. For float32, rounding
/// the result in float64 gives the one that float32 would.
std::optional<Scalar> fold(const Graph& graph, ScalarOp op, const std::vector<ValueId>& operands) {
  std::vector<double> numbers;
  for (const ValueId operand : operands) {
    const auto* fixed = graph[operand].as<op::Constant>();
    if (fixed == nullptr || !is_float(graph[operand].dtype) || std::isnan(std::get<double>(fixed->value))) return {};
    numbers.push_back(std::get<double>(fixed->value));
  }
  // clang-format off
  switch (op) {
    case ScalarOp::Neg: return -numbers[0];
    case ScalarOp::Abs: return std::abs(numbers[0]);
    case ScalarOp::Sub: return numbers[0] - numbers[1];
    case ScalarOp::Lt: return int64_t{numbers[0] < numbers[1]};
    default: return {};
  }
  // clang-format on
}

/// Of the two float32 values around an inexact one, that with an odd last bit. It is never a tie for fewer bits.
double rounded_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const uint32_t truncated = std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(value) ? 1 : 0);
  return std::bit_cast<float>(truncated | (nearest != value ? 1 : 0));
}

}  // namespace

ValueId GraphBuilder::append(Node node) {
  node.origin = origin_;
  graph_.nodes.push_back(std::move(node));
  return graph_.size() - 1;
}

ValueId GraphBuilder::add(Node node) {
  if (node.is<op::View>() && graph_[node.operands[0]].is<op::View>()) {
    const ValueId composed = view(node.operands[0], node.sizes, node.as<op::View>()->map);
    if (node.eager_strides) prefer_strides(composed, *node.eager_strides);
    return composed;
  }
  for (ValueId& operand : node.operands) {
    if (node.is<op::Updates>() && !graph_[operand].applies(ScalarOp::Copy)) operand = apply(ScalarOp::Copy, {operand});
  }
  return append(std::move(node));
}

ValueId GraphBuilder::share(Node node) {
  if (is_empty(node.sizes)) node = {op::Constant{convert(int64_t{0}, node.dtype)}, node.dtype, node.device, node.sizes};
  const auto [entry, is_new] = known_.try_emplace(text(node.device, describe(node), ';', join(node.operands)));
  if (is_new) entry->second = append(std::move(node));
  return entry->second;
}

void GraphBuilder::begin_operator(std::string name, int number) {
  origin_ = static_cast<int>(graph_.origins.size());
  graph_.origins.push_back({std::move(name), number});
}

bool GraphBuilder::require_at_most(const Expr& left, const Expr& right, std::string_view message) {
  if (known_less(right, left)) return false;
  const Expr violation = left - right;
  std::vector<RuntimeAssert>& known = graph_.signature.asserts;
  if (!known_at_most(left, right) && std::ranges::count(known, violation, &RuntimeAssert::violation) == 0) {
    known.push_back({violation, text(graph_.origins.empty() ? "" : graph_.origins.back().name + ": ", message)});
  }
  return true;
}

void GraphBuilder::prefer_strides(ValueId value, Shape strides) {
  std::optional<Shape>& preferred = graph_.nodes[value].eager_strides;
  if (!preferred) preferred = std::move(strides);
}

ValueId GraphBuilder::input(int position, DType dtype, Device device, Shape sizes, Shape strides) {
  return append({op::Input{position, std::move(strides)}, dtype, device, std::move(sizes)});
}

ValueId GraphBuilder::constant(Scalar value, DType dtype, Device device, Shape sizes) {
  const DefaultFloatingPoint mode;
  if (auto* real = std::get_if<double>(&value); real != nullptr && rounds_once_ && is_half(dtype))
    *real = rounded_to_odd(*real);
  return share({op::Constant{convert(value, dtype)}, dtype, device, std::move(sizes)});
}

ValueId GraphBuilder::iota(Expr value, Device device, Shape sizes) {
  if (const auto fixed = value.constant()) return constant(*fixed, DType::Int64, device, std::move(sizes));
  return share({op::Iota{std::move(value)}, DType::Int64, device, std::move(sizes)});
}

ValueId GraphBuilder::apply(ScalarOp op, std::vector<ValueId> operands) {
  FUSILE_CHECK(operands.size() == info(op).arity, info(op).name);
  const Node& last = graph_[operands.back()];
  for (size_t i = 0; i < operands.size(); ++i) {
    const Node& operand = graph_[operands[i]];
    const DType expected = op == ScalarOp::Select && i == 0 ? DType::Bool : last.dtype;
    FUSILE_CHECK(operand.dtype == expected && operand.sizes == last.sizes, info(op).name, " of ", describe(operand),
                 " and ", describe(last));
  }
  FUSILE_CHECK(!is_half(last.dtype) || op <= ScalarOp::Select, info(op).name, " of ", last.dtype);
  const DType dtype = is_comparison(op) ? DType::Bool : last.dtype;
  if (const std::optional<Scalar> folded = fold(graph_, op, operands))
    return constant(*folded, dtype, last.device, last.sizes);
  if (const auto* choice = graph_[operands[0]].as<op::Constant>(); choice != nullptr && op == ScalarOp::Select) {
    return operands[std::get<int64_t>(choice->value) != 0 ? 1 : 2];
  }
  return share({op::Apply{op}, dtype, last.device, last.sizes, operands});
}

ValueId GraphBuilder::cast(ValueId value, DType dtype) {
  const Node& node = graph_[value];
  if (node.dtype == dtype) return value;
  if (const auto* fixed = node.as<op::Constant>(); fixed != nullptr && casts_alike_everywhere(fixed->value, dtype)) {
    return constant(fixed->value, dtype, node.device, node.sizes);
  }
  // Widening a float loses nothing, so narrowing it back gives the original.
  if (node.applies(ScalarOp::Cast) && is_float(dtype) && is_float(node.dtype) &&
      byte_size(node.dtype) > byte_size(dtype) && graph_[node.operands[0]].dtype == dtype) {
    return node.operands[0];
  }
  if (rounds_once_ && node.dtype == DType::Float64 && is_half(dtype)) return cast(before_narrowing(value), dtype);
  return share({op::Apply{ScalarOp::Cast}, dtype, node.device, node.sizes, {value}});
}

/// As `rounded_to_odd`.
ValueId GraphBuilder::before_narrowing(ValueId value) {
  using enum ScalarOp;
  const ValueId nearest = cast(value, DType::Float32);
  if (!rounds_once_ || graph_[value].dtype != DType::Float64) return nearest;
  const ValueId widened = cast(nearest, DType::Float64);
  const ValueId is_too_far = apply(Lt, {apply(Abs, {value}), apply(Abs, {widened})});
  const ValueId truncated = apply(Sub, {bitcast(nearest, DType::Int32), cast(is_too_far, DType::Int32)});
  return bitcast(apply(Or, {truncated, cast(apply(Ne, {widened, value}), DType::Int32)}), DType::Float32);
}

ValueId GraphBuilder::bitcast(ValueId value, DType dtype) {
  const Node& node = graph_[value];
  if (node.dtype == dtype) return value;
  FUSILE_CHECK(byte_size(node.dtype) == byte_size(dtype), node.dtype, " to ", dtype);
  return share({op::Apply{ScalarOp::Bitcast}, dtype, node.device, node.sizes, {value}});
}

ValueId GraphBuilder::view(ValueId value, Shape sizes, Shape map) {
  const Node& node = graph_[value];
  FUSILE_CHECK(map.size() == node.sizes.size(), "a map of rank ", map.size(), " into ", describe(node));
  for (size_t dim = 0; dim < map.size(); ++dim) {
    if (node.sizes[dim] == 1) map[dim] = 0;
  }
  if (sizes == node.sizes && map == index_variables(Role::Dim, sizes)) return value;
  if (const auto* fixed = node.as<op::Constant>()) return constant(fixed->value, node.dtype, node.device, sizes);
  if (const auto* ramp = node.as<op::Iota>(); ramp != nullptr || node.is<op::View>()) {
    Shape composed =
        ramp != nullptr ? Shape{substitute(ramp->value, Role::Dim, map)} : operand_index(graph_, node, 0, map);
    if (index_growth(composed) <= kMaxViewGrowth) {
      return ramp != nullptr ? iota(composed[0], node.device, sizes)
                             : view(node.operands[0], std::move(sizes), std::move(composed));
    }
    // Fusion can store a copy, which it cannot do with a view.
    value = apply(ScalarOp::Copy, {value});
  }
  return share({op::View{std::move(map)}, graph_[value].dtype, graph_[value].device, std::move(sizes), {value}});
}

ValueId GraphBuilder::reshape(ValueId value, const Shape& sizes) {
  const Shape& old_sizes = graph_[value].sizes;
  if (sizes == old_sizes) return value;
  if (is_empty(sizes) || is_empty(old_sizes)) return view(value, sizes, Shape(old_sizes.size()));
  return view(value, sizes, unflatten_index(flatten_index(index_variables(Role::Dim, sizes), sizes), old_sizes));
}

ValueId GraphBuilder::permute(ValueId value, const std::vector<int>& order) {
  Shape sizes;
  Shape map(order.size());
  for (const int source : order) {
    const Expr& size = graph_[value].sizes[source];
    map[source] = Expr::variable(Role::Dim, static_cast<int>(sizes.size()), size);
    sizes.push_back(size);
  }
  return view(value, std::move(sizes), std::move(map));
}

ValueId GraphBuilder::broadcast(ValueId value, const Shape& sizes) {
  const Shape& old_sizes = graph_[value].sizes;
  if (sizes == old_sizes) return value;
  FUSILE_CHECK(old_sizes.size() <= sizes.size(), describe(graph_[value]), " to [", join(sizes), ']');
  const Shape index = index_variables(Role::Dim, sizes);
  return view(value, sizes, Shape(index.end() - std::ssize(old_sizes), index.end()));
}

ValueId GraphBuilder::slice(ValueId value, int dim, const Expr& start, const Expr& length, const Expr& step) {
  Shape sizes = graph_[value].sizes;
  sizes[dim] = length;
  Shape map = index_variables(Role::Dim, sizes);
  map[dim] = start + step * map[dim];
  return view(value, std::move(sizes), std::move(map));
}

ValueId GraphBuilder::gather(ValueId source, std::vector<ValueId> indices, op::Gather how) {
  FUSILE_CHECK(!indices.empty() && indices.size() == how.dims.size());
  const Shape& sizes = graph_[indices[0]].sizes;
  indices.insert(indices.begin(), source);
  return share({std::move(how), graph_[source].dtype, graph_[source].device, sizes, std::move(indices)});
}

ValueId GraphBuilder::cat(std::vector<ValueId> pieces, int dim) {
  const ValueId first = pieces.at(0);
  std::erase_if(pieces, [&](ValueId piece) { return graph_[piece].sizes[dim] == 0; });
  if (pieces.size() <= 1) return pieces.empty() ? first : pieces[0];
  Shape sizes = graph_[first].sizes;
  sizes[dim] = 0;
  for (const ValueId piece : pieces) sizes[dim] += graph_[piece].sizes[dim];
  return share({op::Cat{dim}, graph_[first].dtype, graph_[first].device, std::move(sizes), std::move(pieces)});
}

ValueId GraphBuilder::reduce(ScalarOp combine, ValueId value, std::vector<int> dims) {
  const Node& node = graph_[value];
  FUSILE_CHECK(!is_half(node.dtype), "a reduction of ", node.dtype);
  std::ranges::sort(dims);
  std::erase_if(dims, [&](int dim) { return node.sizes[dim] == 1; });
  if (dims.empty()) {
    if (combine != ScalarOp::Add || !is_float(node.dtype)) return value;
    // A sum starts from zero, so that of -0.0 alone is 0.0.
    return apply(combine, {value, constant(identity_of(combine, node.dtype), node.dtype, node.device, node.sizes)});
  }
  Shape sizes = node.sizes;
  for (const int dim : dims) sizes[dim] = 1;
  if (is_empty(node.sizes)) return constant(identity_of(combine, node.dtype), node.dtype, node.device, sizes);
  return share({op::Reduce{combine, std::move(dims)}, node.dtype, node.device, std::move(sizes), {value}});
}

ValueId GraphBuilder::zero_padded(ValueId value, int dim, const Expr& padding) {
  if (padding == 0) return value;
  Shape sizes = graph_[value].sizes;
  sizes[dim] = padding;
  const ValueId zeros = constant(0.0, graph_[value].dtype, graph_[value].device, sizes);
  return cat({zeros, value, zeros}, dim);
}

ValueId GraphBuilder::sum_of_products(ValueId left, ValueId right, int dim, bool is_gemv, bool allows_tf32) {
  const ValueId products = apply(ScalarOp::Mul, {left, right});
  Node sum = graph_[products];
  if (sum.sizes[dim] == 1 || is_empty(sum.sizes)) return reduce(ScalarOp::Add, products, {dim});
  sum.sizes[dim] = 1;
  return share(
      {op::Reduce{ScalarOp::Add, {dim}, true, is_gemv, allows_tf32}, sum.dtype, sum.device, sum.sizes, {products}});
}

ValueId GraphBuilder::scan(ScalarOp combine, ValueId value, int dim) {
  const Node& node = graph_[value];
  FUSILE_CHECK(!is_half(node.dtype), "a scan of ", node.dtype);
  return node.sizes[dim] == 1 ? value : share({op::Scan{combine, dim}, node.dtype, node.device, node.sizes, {value}});
}

ValueId GraphBuilder::scatter(ValueId base, ValueId values, const std::vector<ValueId>& indices, op::Gather where,
                              std::optional<ScalarOp> combine) {
  const Node target = graph_[base];
  const Shape sizes = graph_[values].sizes;
  FUSILE_CHECK(graph_[values].dtype == target.dtype && indices.size() == where.dims.size());
  if (is_empty(sizes)) return base;
  // An operand may view the very memory that is overwritten. The copies give the layout pass something to stage.
  std::vector<ValueId> operands{apply(ScalarOp::Copy, {values})};
  for (const ValueId index : indices) operands.push_back(apply(ScalarOp::Copy, {index}));
  const ValueId updates =
      append({op::Updates{std::move(where), target.sizes, combine}, target.dtype, target.device, sizes, operands});
  return append({op::Scatter{}, target.dtype, target.device, target.sizes, {base, updates}});
}

ValueId GraphBuilder::reinterpret(ValueId value, DType dtype, Shape sizes, op::Reinterpret how) {
  return share({std::move(how), dtype, graph_[value].device, std::move(sizes), {value}});
}

ValueId GraphBuilder::call(op::Call call, std::vector<ValueId> operands) {
  return append({std::move(call), DType::Opaque, {}, {}, std::move(operands)});
}

ValueId GraphBuilder::result(ValueId call, DType dtype, Device device, Shape sizes, op::Result which) {
  return append({std::move(which), dtype, device, std::move(sizes), {call}});
}

}  // namespace fusile
