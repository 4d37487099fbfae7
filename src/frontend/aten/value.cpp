#include "frontend/aten/value.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "frontend/aten/call.h"
#include "frontend/aten/float8.h"
#include "support/error.h"

namespace fusile::aten {
namespace {

bool may_be_one(const Expr& size) { return size.range().min <= 1 && size.range().max >= 1; }

/// Tracing has checked that the two are equal unless one is 1, but they need not be the same expression.
Expr broadcast_size(const Expr& left, const Expr& right) {
  if (right == 1 || !may_be_one(left)) return left;
  if (left == 1 || !may_be_one(right)) return right;
  return max(left, right);
}

Expr distance(const Expr& left, const Expr& right) { return max(left - right, right - left); }

ScalarOp for_dtype(ScalarOp op, DType dtype) {
  if (dtype != DType::Bool) return op;
  if (op == ScalarOp::Add || op == ScalarOp::Max) return ScalarOp::Or;
  if (op == ScalarOp::Mul || op == ScalarOp::Min) return ScalarOp::And;
  return op;
}

Value first_tensor(std::initializer_list<Term> terms) {
  for (const Term& term : terms) {
    if (const auto* tensor = std::get_if<Value>(&term.content)) return *tensor;
  }
  FUSILE_FAIL("a formula has no tensor");
}

Value as_tensor(const Term& term, Value peer) {
  if (const auto* tensor = std::get_if<Value>(&term.content)) return *tensor;
  return peer.with(peer.graph().constant(std::get<Scalar>(term.content), peer.dtype(), peer.device(), {}));
}

Value apply_broadcast(ScalarOp op, const std::vector<Value>& operands) {
  const DType dtype = operands.back().dtype();
  decline_unless(!is_float8(dtype));
  // Tracing lets some operators pass with dtypes that eager refuses.
  decline_unless(operands[op == ScalarOp::Select ? 1 : 0].dtype() == dtype);
  decline_unless(is_float(dtype) ? op < ScalarOp::Not || op > ScalarOp::Shr : op < ScalarOp::Fma);
  Shape sizes;
  for (const Value operand : operands) sizes = broadcast_sizes(sizes, operand.sizes());
  std::vector<ValueId> ids;
  ids.reserve(operands.size());
  for (const Value operand : operands) ids.push_back(operand.broadcast(sizes).id());
  return operands[0].with(operands[0].graph().apply(op, std::move(ids)));
}

Value as_bits(Value x) {
  const Value wide = x.widened();
  return wide.bitcast(wide.dtype() == DType::Float64 ? DType::Int64 : DType::Int32);
}

int64_t largest_integer(DType dtype) { return std::get<int64_t>(identity_of(ScalarOp::Min, dtype)); }

Value with_negatives_reversed(Value bits) { return where(bits < 0, bits ^ largest_integer(bits.dtype()), bits); }

}  // namespace

Value as_keys(Value x) {
  const Value bits = as_bits(x);
  return where(is_nan(x), largest_integer(bits.dtype()), with_negatives_reversed(bits));
}

Value from_keys(Value keys, DType dtype) { return with_negatives_reversed(keys).bitcast(math_dtype(dtype)); }

double largest_finite(DType dtype) {
  return std::get<double>(from_bits(to_bits(std::numeric_limits<double>::infinity(), dtype) - 1, dtype));
}

Dims dim_range(int first, int end) {
  Dims dims(std::max(end - first, 0));
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

Shape broadcast_sizes(Shape left, Shape right) {
  left.insert(left.begin(), std::max(left.size(), right.size()) - left.size(), 1);
  right.insert(right.begin(), left.size() - right.size(), 1);
  std::ranges::transform(left, right, left.begin(), broadcast_size);
  return left;
}

Shape broadcast_index(const Shape& index, const Shape& sizes) {
  FUSILE_CHECK(sizes.size() <= index.size());
  Shape map(index.end() - std::ssize(sizes), index.end());
  for (size_t dim = 0; dim < map.size(); ++dim) {
    if (map[dim].constant() || map[dim].extent() == sizes[dim]) continue;
    // The step is 0 where the size is 1, which a symbolic size may turn out to be only when the program runs.
    map[dim] *= min(max(sizes[dim] - 1, 0), 1);
  }
  return map;
}

std::optional<double> Value::literal() const {
  const auto* constant = node().as<op::Constant>();
  if (constant == nullptr) return std::nullopt;
  return std::visit([](auto number) { return static_cast<double>(number); }, constant->value);
}

Value Value::to(DType target) const {
  if (target == dtype()) return *this;
  if (is_float8(dtype())) return from_float8(*this).to(target);
  decline_unless(!is_float8(target));  // only copies round to these
  // Eager wraps a float that a narrow integer cannot hold.
  const bool wraps = is_float(dtype()) && is_integer(target) && byte_size(target) < byte_size(DType::Int32);
  // A GPU saturates on the way, so it shows that eager takes uint8 through 64 bits.
  const bool through_int64 = target == DType::UInt8 && node().device.kind == Device::Kind::Cuda;
  return with(graph_->cast(wraps ? graph_->cast(id_, through_int64 ? DType::Int64 : DType::Int32) : id_, target));
}

Value Value::broadcast(const Shape& target) const {
  if (target == node().sizes) return *this;
  decline_unless(node().sizes.size() <= target.size());
  for (int dim = 1; dim <= rank(); ++dim) {
    const Expr own = size(rank() - dim);
    require_at_most(min(distance(own, target[target.size() - dim]), distance(own, 1)), 0,
                    "the shapes do not broadcast");
  }
  return view(target, broadcast_index(index_of(target), sizes()));
}

void Value::require_at_most(const Expr& left, const Expr& right, std::string_view message) const {
  decline_unless(graph_->require_at_most(left, right, message));
}

void Value::require_sizes(const Shape& expected) const {
  decline_unless(rank() == std::ssize(expected));
  for (int dim = 0; dim < rank(); ++dim)
    require_at_most(distance(size(dim), expected[dim]), 0, "the shapes do not match");
}

Value Value::unsqueeze(int dim) const {
  Shape target = sizes();
  target.insert(target.begin() + dim, 1);
  Shape map = index_of(target);
  map.erase(map.begin() + dim);
  return view(target, map);
}

Value Value::squeeze(const Dims& dims) const {
  Shape target;
  Shape map(rank());
  for (int dim = 0; dim < rank(); ++dim) {
    if (std::ranges::count(dims, dim) > 0) continue;
    map[dim] = Expr::variable(Role::Dim, static_cast<int>(target.size()), size(dim));
    target.push_back(size(dim));
  }
  return view(target, map);
}

Value Value::reduce(ScalarOp combine, const Dims& dims) const {
  decline_unless(!is_float8(dtype()));
  return with(graph_->reduce(for_dtype(combine, dtype()), widened().id(), dims));
}

Value apply(ScalarOp op, std::initializer_list<Term> terms) {
  const Value peer = first_tensor(terms).widened();
  std::vector<Value> operands;
  for (const Term& term : terms) operands.push_back(as_tensor(term, peer).widened());
  return apply_broadcast(for_dtype(op, peer.dtype()), operands);
}

Value where(Value condition, const Term& if_true, const Term& if_false) {
  const Value peer = first_tensor({if_true, if_false});
  const Value yes = as_tensor(if_true, peer);
  const Value no = as_tensor(if_false, peer);
  if (yes.dtype() != no.dtype()) return apply_broadcast(ScalarOp::Select, {condition, yes.widened(), no.widened()});
  return apply_broadcast(ScalarOp::Select, {condition, yes, no});
}

Value fma(Value left, const Term& right, const Term& addend) {
  return is_float(left.dtype()) ? apply(ScalarOp::Fma, {left, right, addend}) : left * right + addend;
}

Value cat(const std::vector<Value>& pieces, int dim) {
  const Value first = pieces.at(0);
  Shape sizes = first.sizes();
  std::vector<ValueId> ids;
  for (const Value piece : pieces) {
    sizes[dim] = piece.size(dim);
    ids.push_back(piece.broadcast(sizes).id());  // equal sizes may be spelled differently
  }
  return first.with(first.graph().cat(std::move(ids), dim));
}

Value padded(Value x, int dim, const Expr& before, const Expr& after, Value fill) {
  const auto filler = [&](const Expr& length) {
    Shape sizes = x.sizes();
    sizes[dim] = length;
    return fill.broadcast(sizes);
  };
  return cat({filler(before), x, filler(after)}, dim);
}

Value is_infinite(Value x) { return abs(x) == std::numeric_limits<double>::infinity(); }

Value with_bitcast_last(Value x) {
  const Graph& graph = x.graph().graph();
  const Node node = graph[x.id()];
  if (!node.is<op::View>() || !graph[node.operands[0]].applies(ScalarOp::Bitcast)) return x;
  return x.with(graph[node.operands[0]].operands[0]).view(node.sizes, node.as<op::View>()->map).bitcast(node.dtype);
}

Value sign_bit(Value x) { return (is_float(x.dtype()) ? as_bits(x) : x) < 0; }

Value copy_sign(Value magnitude, Value sign) { return where(sign_bit(sign), -abs(magnitude), abs(magnitude)); }

Expr reduced_count(Value x, const Dims& dims) {
  Expr elements = 1;
  for (const int dim : dims) elements *= x.size(dim);
  return elements;
}

Value count(Value x, const Dims& dims) {
  return x.with(x.graph().iota(reduced_count(x, dims), x.device(), {})).to(math_dtype(x.dtype()));
}

// In two passes, since a mean of squares loses its digits when the mean is large. The second also finds what rounding
// cost the first, so that a row of equal values has exactly that mean, and no spread.
Spread spread_of(Value x, const Dims& dims) {
  const Value rough = mean(x, dims);
  const Value excess = sum(x - rough, dims);
  const Value correction = excess / count(x, dims);
  const Value squares = sum(square(x - rough), dims);
  const Value is_finite = abs(squares) < std::numeric_limits<double>::infinity();
  return {where(is_finite, rough + correction, rough),
          where(is_finite, maximum(squares - excess * correction, 0), squares)};
}

}  // namespace fusile::aten
