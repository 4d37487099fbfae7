// The public operations are the lowerings' formulas, behind checks that tracing would otherwise have made.

#include <algorithm>

#include "frontend/aten/ops/indexing.h"
#include "fusile/fusile.h"
#include "graph/text/text_form.h"
#include "graph/text/verify.h"
#include "support/error.h"

namespace fusile {

struct Builder::Impl {
  GraphBuilder graph;
  Shape sizes;
  int input_count = 0;
};

struct Tensor::Impl {
  std::shared_ptr<Builder::Impl> builder;
  aten::Value value;
};

namespace {

using aten::Value;

std::string describe(Value x) { return text(x.dtype(), '[', join(x.sizes()), ']'); }

/// Adds the operation `name` on `operands`, which must share a builder.
Tensor add(std::string_view name, const std::vector<Tensor>& operands, const std::function<Value()>& formula) {
  if (operands.empty()) throw Error(text(name, " needs a tensor"));
  const std::shared_ptr<Builder::Impl>& builder = operands[0].impl().builder;
  const auto refuse = [&](std::string_view why) {
    std::vector<std::string> described;
    for (const Tensor& operand : operands) described.push_back(describe(operand.impl().value));
    return Error(text(name, " of ", join(described, " and "), ": ", why));
  };
  if (std::ranges::any_of(operands, [&](const Tensor& x) { return x.impl().builder != builder; }))
    throw refuse("they belong to different builders");
  builder->graph.begin_operator(std::string(name));
  try {
    return Tensor(std::make_shared<const Tensor::Impl>(Tensor::Impl{builder, formula()}));
  } catch (const aten::Declined&) {
    throw refuse("these sizes or types do not fit");
  } catch (const Error& error) {
    throw refuse(error.what());
  }
}

int dimension(int dim, int rank) {
  require(dim >= -rank && dim < rank, "there is no dimension ", dim);
  return dim < 0 ? dim + rank : dim;
}

aten::Dims distinct_dimensions(std::vector<int> dims, int rank) {
  std::vector<bool> seen(rank);
  for (int& dim : dims) {
    dim = dimension(dim, rank);
    require(!seen[dim], "dimension ", dim, " is named twice");
    seen[dim] = true;
  }
  return dims;
}

Shape shape_of(const Builder::Impl& builder, const std::vector<Size>& sizes) {
  Shape shape;
  for (const Size& size : sizes) {
    require(size.value >= 0 && (!size.is_open || size.value < std::ssize(builder.sizes)), size.value,
            " is not a size of this builder");
    shape.push_back(size.is_open ? builder.sizes[size.value] : size.value);
  }
  return shape;
}

/// Stricter than in PyTorch: an open size never stands for a 1 that is repeated.
void require_broadcast(Value x, const Shape& sizes) {
  require(x.rank() <= std::ssize(sizes), "it has more dimensions than [", join(sizes), "]");
  for (int dim = 1; dim <= x.rank(); ++dim) {
    const Expr own = x.size(x.rank() - dim);
    require(own == 1 || own == sizes[sizes.size() - dim], "[", join(x.sizes()), "] does not broadcast to [",
            join(sizes), "]");
  }
}

Tensor reduce(std::string_view name, const Tensor& x, const std::vector<int>& given,
              const std::function<Value(Value, const aten::Dims&)>& formula) {
  return add(name, {x}, [&] {
    aten::Dims dims = distinct_dimensions(given, x.rank());
    std::ranges::sort(dims);
    return formula(x.impl().value, dims).to(x.dtype());
  });
}

ScalarOp operation_named(std::string_view name) {
  for (auto number = static_cast<int>(ScalarOp::Select); number <= static_cast<int>(kLastScalarOp); ++number) {
    if (info(static_cast<ScalarOp>(number)).name == name) return static_cast<ScalarOp>(number);
  }
  throw Error("there is no such operation");
}

Tensor add_input(const std::shared_ptr<Builder::Impl>& builder, DType dtype, const std::vector<Size>& sizes,
                 const std::vector<int64_t>& strides, bool is_invariant) {
  require(dtype < DType::Opaque, "an input needs a type of element");
  const Shape shape = shape_of(*builder, sizes);
  const op::Input input{builder->input_count,
                        strides.empty() ? contiguous_strides(shape) : Shape(strides.begin(), strides.end()),
                        is_invariant};
  verify({}, Node{input, dtype, {}, shape});
  const Value value(builder->graph, builder->graph.add({input, dtype, kHost, shape}));
  ++builder->input_count;
  return Tensor(std::make_shared<const Tensor::Impl>(Tensor::Impl{builder, value}));
}

}  // namespace

DType Tensor::dtype() const { return impl_->value.dtype(); }
int Tensor::rank() const { return impl_->value.rank(); }

Tensor Tensor::to(DType dtype) const {
  return add("to", {*this}, [&] {
    require(dtype < DType::Opaque, "that is not a type of element");
    return impl_->value.to(dtype);
  });
}

Tensor Tensor::reshape(const std::vector<Size>& sizes) const {
  return add("reshape", {*this}, [&] {
    const Shape shape = shape_of(*impl_->builder, sizes);
    require(element_count(shape) == element_count(impl_->value.sizes()), "[", join(shape),
            "] has another number of elements");
    return impl_->value.reshape(shape);
  });
}

Tensor Tensor::broadcast(const std::vector<Size>& sizes) const {
  return add("broadcast", {*this}, [&] {
    const Shape shape = shape_of(*impl_->builder, sizes);
    require_broadcast(impl_->value, shape);
    return impl_->value.broadcast(shape);
  });
}

Tensor Tensor::permute(const std::vector<int>& order) const {
  return add("permute", {*this}, [&] {
    require(std::ssize(order) == rank(), "the order must name every dimension");
    return impl_->value.permute(distinct_dimensions(order, rank()));
  });
}

Tensor Tensor::slice(int dim, int64_t start, int64_t stop, int64_t step) const {
  return add("slice", {*this}, [&] {
    const Value x = impl_->value;
    dim = dimension(dim, rank());
    require(0 <= start && start <= stop && step > 0, "it needs 0 <= start <= stop, and a positive step");
    require(x.graph().require_at_most(stop, x.size(dim), "it stops past the end"), "it stops past the end");
    require(stop <= x.size(dim).hint(), "it stops past the typical size");
    return x.slice(dim, start, ceil_div(stop - start, step), step);
  });
}

Tensor Tensor::take(int dim, const Tensor& indices) const {
  return add("take", {*this, indices},
             [&] { return aten::look_up(impl_->value, dimension(dim, rank()), indices.impl().value); });
}

Tensor Tensor::sum(const std::vector<int>& dims) const { return reduce("sum", *this, dims, aten::sum); }

Tensor Tensor::mean(const std::vector<int>& dims) const {
  return reduce("mean", *this, dims, [](Value x, const aten::Dims& sorted) {
    require(is_float(x.dtype()), "it needs floats");
    return aten::mean(x, sorted);
  });
}

Tensor Tensor::max(const std::vector<int>& dims) const {
  return reduce("max", *this, dims, [](Value x, const aten::Dims& sorted) { return x.reduce(ScalarOp::Max, sorted); });
}

Tensor Tensor::min(const std::vector<int>& dims) const {
  return reduce("min", *this, dims, [](Value x, const aten::Dims& sorted) { return x.reduce(ScalarOp::Min, sorted); });
}

Tensor elementwise(std::string_view operation, const std::vector<Operand>& operands) {
  std::vector<Tensor> tensors;
  for (const Operand& operand : operands) {
    if (operand.tensor) tensors.push_back(*operand.tensor);
  }
  return add(operation, tensors, [&] {
    const ScalarOp op = operation_named(operation);
    require(std::ssize(operands) == info(op).arity, "it takes ", info(op).arity, " operands");
    const bool selects = op == ScalarOp::Select;
    require(!selects || (operands[0].tensor && tensors.size() > 1),
            "its condition, and one alternative, must be tensors");
    const Value peer = tensors.back().impl().value;
    const DType dtype = peer.dtype();
    require(is_defined_on(op, math_dtype(dtype)), "it is not defined on ", dtype);

    Shape sizes;
    for (const Tensor& tensor : tensors) sizes = aten::broadcast_sizes(sizes, tensor.impl().value.sizes());
    std::vector<ValueId> ids;
    for (const auto& [tensor, number] : operands) {
      const DType expected = selects && ids.empty() ? DType::Bool : dtype;
      require(!tensor || tensor->dtype() == expected, "`to` must first give them the right types");
      require(tensor || is_float(dtype) || static_cast<double>(std::get<int64_t>(convert(number, dtype))) == number,
              dtype, " cannot hold the number");
      const Value x =
          tensor ? tensor->impl().value : peer.with(peer.graph().constant(number, math_dtype(dtype), {}, {}));
      require_broadcast(x, sizes);
      ids.push_back(x.widened().broadcast(sizes).id());
    }
    return peer.with(peer.graph().apply(op, ids)).to(is_comparison(op) ? DType::Bool : dtype);
  });
}

Tensor concatenate(const std::vector<Tensor>& pieces, int dim) {
  return add("concatenate", pieces, [&] {
    dim = dimension(dim, pieces[0].rank());
    std::vector<Value> values;
    Shape sizes = pieces[0].impl().value.sizes();
    for (const Tensor& piece : pieces) {
      const Value x = values.emplace_back(piece.impl().value);
      require(x.dtype() == values[0].dtype() && x.rank() == values[0].rank(), "they differ in type or rank");
      sizes[dim] = x.size(dim);
      require(x.sizes() == sizes, "they differ in another dimension");
    }
    return aten::cat(values, dim);
  });
}

Tensor matmul(const Tensor& left, const Tensor& right) {
  return add("matmul", {left, right}, [&] {
    const Value x = left.impl().value;
    const Value y = right.impl().value;
    require(x.dtype() == DType::Float32 && y.dtype() == DType::Float32 && x.rank() == 2 && y.rank() == 2,
            "it needs matrices of f32");
    require(x.size(1) == y.size(0), "their inner sizes differ");
    return x.with(x.graph().add({op::Dot{}, DType::Float32, kHost, {x.size(0), y.size(1)}, {x.id(), y.id()}}));
  });
}

Builder::Builder() : impl_(std::make_shared<Impl>()) {}

Size Builder::size(int64_t typical) {
  require(typical >= 0, "a size cannot be ", typical);
  Size size(std::ssize(impl_->sizes));
  size.is_open = true;
  impl_->sizes.push_back(Expr::size(static_cast<int>(size.value), {.min = 0}, typical));
  return size;
}

Tensor Builder::input(DType dtype, const std::vector<Size>& sizes, const std::vector<int64_t>& strides) {
  return add_input(impl_, dtype, sizes, strides, false);
}

Tensor Builder::weight(DType dtype, const std::vector<Size>& sizes, const std::vector<int64_t>& strides) {
  return add_input(impl_, dtype, sizes, strides, true);
}

void Builder::output(const Tensor& tensor) {
  require(tensor.impl().builder == impl_, "that output belongs to another builder");
  const Value x = tensor.impl().value;
  std::vector<GraphSignature::Output>& outputs = impl_->graph.signature().outputs;
  outputs.push_back({x.id(), static_cast<int>(outputs.size()), {contiguous_strides(x.sizes()), 0}});
}

std::string Builder::text() const { return write_graph(impl_->graph.graph()); }

}  // namespace fusile
