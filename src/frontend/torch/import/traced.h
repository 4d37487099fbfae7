#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "frontend/aten/lowering.h"
#include "frontend/torch/python.h"

// What Python's walk over an FX graph hands to the importer, and what it gets back.
namespace fusile::torch {

/// A strided tensor with no hidden state, as tracing saw it. Its integers are ints or sympy expressions.
struct TracedTensor {
  nb::object dtype;
  nb::object device;
  nb::tuple sizes;
  nb::tuple strides;
  nb::object offset;
  int64_t storage;  ///< equal for tensors that share memory
};

struct TracedInteger {
  nb::object value;
};

/// A Python float whose value is only known when the program runs.
struct TracedFloat {};

/// What a graph may call.
struct Callee {
  enum class Layout : uint8_t { Any, Exact, Contiguous };
  struct Parameter {
    std::string name;
    nb::object default_value;
  };

  std::string name;
  nb::object function;
  bool is_aten;
  bool has_effects;
  Layout operand_layout;
  std::vector<Parameter> parameters;  ///< of an ATen operator
  /// A result may share memory with an operand, though tracing does not show it.
  bool may_alias = true;
  /// It may hold on to an operand after it returns.
  bool keeps_operands = true;
  /// It overwrites this many of its first operands. Their new contents are traced as results after those it returns.
  int overwritten_count = 0;
  bool only_queues_work = false;  ///< as for op::Call
};

/// What a node of the FX graph stands for.
struct Value {
  struct Tensor : aten::Tensor {
    int64_t traced_storage;
    /// Equal for a tensor and its views. Unlike `base`, it tells a copy from its source.
    int storage;
    /// A scatter into a view keeps that view's offset in eager, but is traced without it.
    Expr untraced_offset = 0;
  };
  struct Object {
    ValueId value;
    bool is_float = false;
  };
  std::variant<Tensor, Expr, Object> value;
  /// Its position, if it is one of the graph's inputs.
  std::optional<size_t> input = {};
};

/// The Value that `object` wraps, or null if it is a constant or a container.
const Value* as_value(nb::handle object);
nb::object wrap(Value value);

/// Null unless `traced` is one of that type.
template <class Traced>
const Traced* as(nb::handle traced) {
  return nb::isinstance<Traced>(traced) ? nb::inst_ptr<Traced>(traced) : nullptr;
}

/// Null if the value is null, or no tensor.
const Value::Tensor* tensor_in(const Value* value);
/// Of a tensor or an object.
ValueId node_of(const Value& value);
Value::Object opaque_object(ValueId node, nb::handle traced);
/// Whether both are tensors, and agree in dtype, device and sizes.
bool can_store(const Value::Tensor* to, const Value::Tensor* from);

/// The arguments of an ATen operator in its schema's order, or nothing if one of them is opaque. A Python
/// float becomes a 0-d float64 CPU tensor, whose value is still the opaque node.
/// `convert` is asked first about each item.
using Converter = std::function<std::optional<aten::Argument>(nb::handle object)>;
std::optional<std::vector<aten::Argument>> bind_arguments(const Callee& callee, const nb::tuple& arguments,
                                                          const nb::dict& keywords, const Converter& convert = {});

}  // namespace fusile::torch
