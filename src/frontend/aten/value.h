#pragma once

#include <concepts>
#include <initializer_list>
#include <optional>
#include <variant>
#include <vector>

#include "graph/builder.h"

namespace fusile::aten {

using Dims = std::vector<int>;

double largest_finite(DType dtype);

/// The dimensions from `first` up to, but not including, `end`.
Dims dim_range(int first, int end);
/// The variables in which the index map of a node of these sizes is written.
inline Shape index_of(const Shape& sizes) { return index_variables(Role::Dim, sizes); }
Shape broadcast_sizes(Shape left, Shape right);
/// The index into a tensor of `sizes` that broadcasting reads for `index`, which may have more dimensions.
Shape broadcast_index(const Shape& index, const Shape& sizes);

/// A tensor in a graph under construction.
class Value {
 public:
  Value(GraphBuilder& graph, ValueId id) : graph_(&graph), id_(id) {}

  GraphBuilder& graph() const { return *graph_; }
  ValueId id() const { return id_; }
  DType dtype() const { return node().dtype; }
  Device device() const { return node().device; }
  Shape sizes() const { return node().sizes; }
  Expr size(int dim) const { return node().sizes.at(dim); }
  int rank() const { return static_cast<int>(node().sizes.size()); }
  /// The number in every element, if this is a constant.
  std::optional<double> literal() const;

  Value to(DType target) const;
  Value widened() const { return to(math_dtype(dtype())); }
  Value bitcast(DType target) const { return with(graph_->bitcast(id_, target)); }

  Value view(const Shape& target, const Shape& map) const { return with(graph_->view(id_, target, map)); }
  Value reshape(const Shape& target) const { return with(graph_->reshape(id_, target)); }
  Value permute(const Dims& order) const { return with(graph_->permute(id_, order)); }
  Value slice(int dim, const Expr& start, const Expr& length, const Expr& step = 1) const {
    return with(graph_->slice(id_, dim, start, length, step));
  }
  Value broadcast(const Shape& target) const;
  Value unsqueeze(int dim) const;
  /// Takes element 0 along each of `dims`.
  Value squeeze(const Dims& dims) const;

  /// `dims` are sorted, and stay with size 1. The result is widened.
  Value reduce(ScalarOp combine, const Dims& dims) const;

  /// For what eager checks of sizes and tracing may not. If it never holds, ATen is left to raise its own error.
  void require_at_most(const Expr& left, const Expr& right, std::string_view message) const;
  void require_sizes(const Shape& expected) const;

  /// Another node of the same graph.
  Value with(ValueId other) const { return {*graph_, other}; }

 private:
  const Node& node() const { return (*graph_)[id_]; }

  GraphBuilder* graph_;
  ValueId id_;
};

/// An operand in a formula: a tensor, or a number that takes the dtype of the tensors beside it.
struct Term {
  // NOLINTBEGIN(google-explicit-constructor)
  Term(Value tensor) : content(tensor) {}
  Term(std::integral auto number) : content(Scalar(static_cast<int64_t>(number))) {}
  Term(double number) : content(Scalar(number)) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<Scalar, Value> content;
};

/// Formulas broadcast their operands, and widen 16-bit floats. The result stays wide until `to` rounds it.
/// On bool, a sum or maximum is `or`, and a product or minimum is `and`.
Value apply(ScalarOp op, std::initializer_list<Term> terms);
/// Widens only if the alternatives differ in dtype. At least one of them is a tensor.
Value where(Value condition, const Term& if_true, const Term& if_false);
/// `left * right + addend`, rounded once.
Value fma(Value left, const Term& right, const Term& addend);
/// The pieces have one dtype and rank, and at least one exists.
Value cat(const std::vector<Value>& pieces, int dim);
/// `x` between two runs of the 0-d `fill`, whose lengths are not negative.
Value padded(Value x, int dim, const Expr& before, const Expr& after, Value fill);

inline Value operator-(Value x) { return apply(ScalarOp::Neg, {x}); }
inline Value operator~(Value x) { return apply(ScalarOp::Not, {x}); }
inline Value operator+(const Term& x, const Term& y) { return apply(ScalarOp::Add, {x, y}); }
inline Value operator-(const Term& x, const Term& y) { return apply(ScalarOp::Sub, {x, y}); }
inline Value operator*(const Term& x, const Term& y) { return apply(ScalarOp::Mul, {x, y}); }
inline Value operator/(const Term& x, const Term& y) { return apply(ScalarOp::Div, {x, y}); }
inline Value operator%(const Term& x, const Term& y) { return apply(ScalarOp::Rem, {x, y}); }
inline Value operator&(const Term& x, const Term& y) { return apply(ScalarOp::And, {x, y}); }
inline Value operator|(const Term& x, const Term& y) { return apply(ScalarOp::Or, {x, y}); }
inline Value operator^(const Term& x, const Term& y) { return apply(ScalarOp::Xor, {x, y}); }
inline Value operator==(const Term& x, const Term& y) { return apply(ScalarOp::Eq, {x, y}); }
inline Value operator!=(const Term& x, const Term& y) { return apply(ScalarOp::Ne, {x, y}); }
inline Value operator<(const Term& x, const Term& y) { return apply(ScalarOp::Lt, {x, y}); }
inline Value operator<=(const Term& x, const Term& y) { return apply(ScalarOp::Le, {x, y}); }
inline Value operator>(const Term& x, const Term& y) { return y < x; }
inline Value operator>=(const Term& x, const Term& y) { return y <= x; }

inline Value minimum(Value x, const Term& y) { return apply(ScalarOp::Min, {x, y}); }
inline Value maximum(Value x, const Term& y) { return apply(ScalarOp::Max, {x, y}); }
inline Value pow(Value x, const Term& y) { return apply(ScalarOp::Pow, {x, y}); }
inline Value abs(Value x) { return apply(ScalarOp::Abs, {x}); }
inline Value floor(Value x) { return apply(ScalarOp::Floor, {x}); }
inline Value trunc(Value x) { return apply(ScalarOp::Trunc, {x}); }
inline Value sqrt(Value x) { return apply(ScalarOp::Sqrt, {x}); }
inline Value rsqrt(Value x) { return apply(ScalarOp::Rsqrt, {x}); }
inline Value exp(Value x) { return apply(ScalarOp::Exp, {x}); }
inline Value expm1(Value x) { return apply(ScalarOp::Expm1, {x}); }
inline Value log(Value x) { return apply(ScalarOp::Log, {x}); }
inline Value log1p(Value x) { return apply(ScalarOp::Log1p, {x}); }
inline Value erf(Value x) { return apply(ScalarOp::Erf, {x}); }
inline Value tanh(Value x) { return apply(ScalarOp::Tanh, {x}); }
/// Whether `x` has 16 bits on a GPU. There the precise functions take longer than moving such an element does, and
/// rounding to it drops the digits that they add.
inline bool allows_approximation(Value x) { return is_half(x.dtype()) && x.device().kind == Device::Kind::Cuda; }
inline Value exp(Value x, bool rough) { return apply(rough ? ScalarOp::ApproxExp : ScalarOp::Exp, {x}); }
inline Value sigmoid(Value x, bool rough) { return apply(rough ? ScalarOp::ApproxSigmoid : ScalarOp::Sigmoid, {x}); }
inline Value sigmoid(Value x) { return sigmoid(x, allows_approximation(x)); }
inline Value square(Value x) { return x * x; }
inline Value is_nan(Value x) { return x != x; }  // NOLINT(misc-redundant-expression)
Value is_infinite(Value x);
/// A view of a Bitcast as the Bitcast of a view, so that reading a part needs no copy of the whole in the other dtype.
Value with_bitcast_last(Value x);

Value sign_bit(Value x);
Value copy_sign(Value magnitude, Value sign);
/// Integers in the order of the floats, with -0.0 below 0.0 and NaN above all. `from_keys` is the inverse.
Value as_keys(Value x);
Value from_keys(Value keys, DType dtype);

inline Value sum(Value x, const Dims& dims) { return x.reduce(ScalarOp::Add, dims); }
/// Of elements whose largest is zero. Those far below it, of which a rough exponential loses digits, add next to
/// nothing.
inline Value log_of_summed_exps(Value x, const Dims& dims) {
  return log(sum(exp(x, x.device().kind == Device::Kind::Cuda), dims));
}
/// How many elements a reduction of `x` along `dims` combines, and the same as a 0-d tensor of its widened dtype.
Expr reduced_count(Value x, const Dims& dims);
Value count(Value x, const Dims& dims);
inline Value mean(Value x, const Dims& dims) { return sum(x, dims) / count(x, dims); }

/// The mean, and the sum of the squared distances from it.
struct Spread {
  Value mean;
  Value squares;
};
Spread spread_of(Value x, const Dims& dims);

}  // namespace fusile::aten
