#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "graph/builder.h"
#include "reference/random_graph.h"

namespace fusile::reference {

/// Grows one random graph. Each step takes a value and returns one that is computed from it.
class Generator {
 public:
  Generator(uint64_t seed, Device device, std::vector<IdentityCall> calls, bool has_products)
      : dice_(seed), device_(device), calls_(std::move(calls)), has_products_(has_products) {}
  RandomGraph generate() &&;

 private:
  /// With the hints of the sizes, no value is much larger than this.
  static constexpr int64_t kMaxElements = 12000;

  // Operands and arithmetic: random_graph.cpp.
  ValueId step(ValueId value);
  DType any_dtype();
  Expr any_size(int64_t room);
  Shape any_sizes();
  Shape any_strides(const Shape& sizes);
  ValueId new_input(const Shape& sizes, DType dtype);
  ValueId fresh(const Shape& sizes, DType dtype);
  /// A value of these sizes and this dtype: made of an earlier one if possible, which closes a diamond.
  ValueId partner(const Shape& wanted, DType wanted_dtype);
  ValueId partner(ValueId value) { return partner(sizes(value), dtype(value)); }
  ValueId with_constant(ScalarOp op, ValueId value, int64_t constant);
  /// Runs `compute` in float32 if the value is a 16-bit float.
  ValueId widened(ValueId value, ValueId (Generator::*compute)(ValueId));
  ValueId arithmetic(ValueId value);
  ValueId float_arithmetic(ValueId value);
  ValueId integer_arithmetic(ValueId value);
  ValueId selection(ValueId value);
  ValueId conversion(ValueId value);
  ValueId reduction(ValueId value);
  ValueId multiplied(ValueId value);
  ValueId convolved(ValueId image);

  // Steps that move elements: random_movement.cpp.
  int64_t room(ValueId value) const;
  ValueId strided_view(ValueId value);
  ValueId sliced(ValueId value);
  ValueId expanded(ValueId value);
  ValueId windowed(ValueId value);
  ValueId remapped(ValueId value);
  ValueId reshaped(ValueId value);
  ValueId concatenated(ValueId value);
  struct Selection {
    std::vector<ValueId> indices;
    op::Gather where;
  };
  std::optional<Selection> any_selection(ValueId value);
  ValueId gathered(ValueId value);
  ValueId reinterpreted(ValueId value);
  ValueId called(ValueId value);

  // The signature: random_contract.cpp.

  void add_output(ValueId value);
  void add_views(ValueId base, const Shape& strides, std::optional<ValueId> input);

  // Scans, scatters and mutations: random_writes.cpp.
  ValueId scanned(ValueId value);
  ValueId scattered(ValueId value);
  /// New contents for a tensor: any value, or the old ones with parts replaced or moved.
  ValueId edited(ValueId value);
  void add_mutation();
  /// A chain of writes to a tensor that is no input.
  void add_local_edits();

  Shape sizes(ValueId value) const { return builder_[value].sizes; }
  DType dtype(ValueId value) const { return builder_[value].dtype; }

  Dice dice_;
  Device device_;
  std::vector<IdentityCall> calls_;
  bool has_products_;
  GraphBuilder builder_;
  bool is_symbolic_ = false;
  std::vector<Expr> symbols_;
  std::vector<ValueId> inputs_;
  std::vector<ValueId> values_;
  int storages_ = 0;
};

}  // namespace fusile::reference
