#pragma once

#include <exception>
#include <optional>
#include <string_view>
#include <vector>

#include "frontend/aten/lowering.h"
#include "frontend/aten/value.h"

namespace fusile::aten {

/// Ends a lowering whose arguments must be left to ATen. It never leaves `lower`.
struct Declined : std::exception {};

inline void decline_unless(bool supported) {
  if (!supported) throw Declined();
}

/// The operator being lowered. Arguments are read by their position in its schema; one that is not of the kind asked
/// for, such as a tensor on another device or a symbolic integer where a constant is needed, declines the operator.
class Call {
 public:
  Call(GraphBuilder& graph, const Operator& traced) : graph_(&graph), traced_(&traced) {}

  const std::vector<TensorMeta>& results() const { return traced_->results; }
  /// These describe the first result.
  DType dtype() const { return results()[0].dtype; }
  const Shape& sizes() const { return results()[0].sizes; }
  int rank() const { return static_cast<int>(sizes().size()); }
  bool on_cpu() const { return device().kind == Device::Kind::Cpu; }

  const Settings& settings() const { return traced_->settings; }

  /// False for None, and past the last argument, so that overloads with fewer arguments can share a rule.
  bool has(int position) const;
  bool is_tensor(int position) const { return has(position) && std::holds_alternative<Tensor>(at(position).value); }
  bool is_real(int position) const { return has(position) && std::holds_alternative<double>(at(position).value); }

  const Tensor& traced(int position) const { return get<Tensor>(at(position)); }
  Value tensor(int position) const { return value_of(traced(position).value); }
  /// A list of tensors, with nothing for each None.
  std::vector<std::optional<Value>> tensors(int position) const;

  /// A tensor or a number, converted to `dtype`: by default, the result's.
  Value operand(int position, DType dtype) const;
  Value operand(int position) const { return operand(position, dtype()); }
  /// The same, where eager raises an error for a number that the result's dtype cannot hold.
  Value checked_operand(int position) const;
  /// The same where eager reads a 0-d tensor as a number, and checks that too.
  Value item_operand(int position) const;
  /// The same for a bound of `clamp`. `op` is Max for a lower bound and Min for an upper one.
  Value bound_operand(int position, ScalarOp op) const;
  /// The dtype to which eager promotes two operands.
  DType common_dtype(int left, int right) const;

  bool flag(int position) const { return has(position) && get<bool>(at(position)); }
  std::vector<bool> flags(int position) const;
  std::string_view word(int position) const { return get<std::string>(at(position)); }
  Expr integer(int position) const { return get<Expr>(at(position)); }
  Shape integers(int position) const;
  int64_t constant(int position) const;
  double real(int position) const;
  /// A dimension, or a list of them, counted from the front. A 0-d tensor accepts 0 and -1, which give 0.
  int dim(int position, int rank) const;
  Dims dims(int position, int rank) const;

  /// On the result's device. Only a constant can come from another.
  Value value_of(ValueId id) const;
  Value full(Scalar number, DType dtype, const Shape& sizes = {}) const;
  Value iota(const Expr& value, const Shape& sizes) const;
  /// An iota as int32 where that is proven to hold it, which is cheaper to compare and select.
  Value narrow_iota(const Expr& value, const Shape& sizes) const;

 private:
  Device device() const { return results()[0].device; }
  const Argument& at(int position) const { return traced_->arguments.at(position); }
  Argument::List as_list(int position) const;
  Value checked_integer(const Expr& number) const;

  template <class T>
  static const T& get(const Argument& argument) {
    decline_unless(std::holds_alternative<T>(argument.value));
    return std::get<T>(argument.value);
  }

  GraphBuilder* graph_;
  const Operator* traced_;
};

}  // namespace fusile::aten
