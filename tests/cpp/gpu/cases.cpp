#include "gpu/cases.h"

#include "reference/dice.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

using enum ScalarOp;

/// Vectors and a remainder.
const Shape kOddLength{203};

/// Numbers whose sums and exponentials stay finite, so that every element of a result is a sharp test.
void fill_modestly(std::span<const reference::Tensor> inputs) {
  reference::Dice dice(2);
  for (const reference::Tensor& input : inputs) {
    reference::for_each_index(
        input.sizes, [&](const reference::Numbers& index) { input.set(index, dice.between(-400, 400) / 128.0); });
  }
}

}  // namespace

std::vector<DType> all_dtypes() {
  std::vector<DType> dtypes;
  for (int i = 0; i <= static_cast<int>(DType::Float64); ++i) dtypes.push_back(static_cast<DType>(i));
  return dtypes;
}

Case every_operation(DType dtype) {
  Case test{text("operations on ", dtype)};
  const ValueId a = test.input(dtype, kOddLength);
  const ValueId b = test.input(dtype, kOddLength);
  const ValueId condition = test.input(DType::Bool, kOddLength);
  test.output(test.graph.apply(Select, {condition, a, b}));
  test.output(test.graph.apply(Select, {condition, a, test.constant(-2.5, a)}));
  for (int i = static_cast<int>(Neg); i <= static_cast<int>(kLastScalarOp); ++i) {
    const auto op = static_cast<ScalarOp>(i);
    if (!is_defined_on(op, dtype)) continue;
    std::vector<ValueId> operands{a, b, a};
    operands.resize(info(op).arity);
    if (op == Shl || op == Shr) {
      operands[1] = test.graph.apply(And, {b, test.constant(int64_t{8} * byte_size(dtype) - 1, b)});
    } else if ((op == Div || op == Rem) && is_integer(dtype)) {
      operands[1] = test.graph.apply(Or, {b, test.constant(int64_t{1}, b)});
    }
    test.output(test.graph.apply(op, operands));
  }
  return test;
}

Case every_conversion(DType dtype) {
  Case test{text("conversions from ", dtype)};
  const ValueId x = test.input(dtype, kOddLength);
  for (const DType to : all_dtypes()) {
    if (to == dtype) continue;
    test.output(test.graph.cast(x, to));
    if (byte_size(to) == byte_size(dtype) && to != DType::Bool && dtype != DType::Bool) {
      test.output(test.graph.bitcast(x, to));
    }
  }
  return test;
}

Case scale_and_shift(DType dtype, const Expr& rows, const Expr& columns) {
  Case test{text("scale and shift of ", dtype, "[", rows, ", ", columns, "]")};
  const auto operand = [&](const Shape& sizes) {
    return test.graph.broadcast(test.graph.cast(test.input(dtype, sizes), DType::Float32), {rows, columns});
  };
  const ValueId scaled = test.graph.apply(Mul, {operand({rows, columns}), operand({rows, 1})});
  test.output(test.graph.cast(test.graph.apply(Add, {scaled, operand({columns})}), dtype));
  return test;
}

Case scale_by_group(const Expr& batch, const Expr& pixels) {
  Case test{text("scale by group of [", batch, ", ", pixels, ", 40]")};
  const Shape sizes{batch, pixels, 40};
  const Shape index = index_variables(Role::Dim, sizes);
  const ValueId x = test.input(DType::Float32, sizes);
  const ValueId scale =
      test.graph.view(test.input(DType::Float32, {batch, 4}), sizes, {index[0], floor_div(index[2], 10)});
  test.output(test.graph.apply(Mul, {x, scale}));
  return test;
}

Case softmax(DType dtype, const Shape& sizes, const std::vector<int>& dims) {
  Case test{text("softmax of ", dtype, "[", join(sizes), "] over ", join(dims))};
  const ValueId x = test.graph.cast(test.input(dtype, sizes), DType::Float32);
  const ValueId weights = test.graph.apply(Exp, {test.graph.apply(Sub, {x, test.spread(Max, x, dims)})});
  test.output(test.graph.cast(test.graph.apply(Div, {weights, test.spread(Add, weights, dims)}), dtype));
  test.fill = fill_modestly;
  return test;
}

Case plain_reduction(ScalarOp combine, DType dtype, const Shape& sizes, const std::vector<int>& dims) {
  Case test{text(info(combine).name, " of ", dtype, "[", join(sizes), "] over ", join(dims))};
  test.output(test.graph.reduce(combine, test.input(dtype, sizes), dims));
  if (is_float(dtype) && combine == Add) test.fill = fill_modestly;
  return test;
}

Case embedding(int64_t table_rows, int64_t count, int64_t width) {
  Case test{text("embedding of width ", width)};
  const ValueId table = test.input(DType::Float32, {table_rows, width});
  const ValueId ids = test.graph.broadcast(test.input(DType::Int64, {count, 1}), {count, width});
  const Shape index = index_variables(Role::Dim, {count, width});
  test.output(test.graph.gather(table, {ids}, {.map = {0, index[1]}, .dims = {0}, .wraps = true}));
  test.fill = [=](std::span<const reference::Tensor> inputs) {
    for (int64_t i = 0; i < count; ++i) inputs[1].set({i, 0}, i * 7 % (2 * table_rows) - table_rows);
  };
  return test;
}

ValueId factor(Case& one, DType dtype, const Shape& sizes, int own, bool runs_along_depth) {
  const Shape at = index_variables(Role::Dim, sizes);
  const ValueId view = runs_along_depth
                           ? one.graph.view(one.input(dtype, {sizes[own], sizes[2]}), sizes, {at[own], at[2]})
                           : one.graph.view(one.input(dtype, {sizes[2], sizes[own]}), sizes, {at[2], at[own]});
  return one.graph.cast(view, DType::Float32);
}

ValueId product(Case& one, ValueId left, ValueId right) {
  const Shape sizes = one.graph[left].sizes;
  const Shape kept{sizes[0], sizes[1]};
  const Shape at = index_variables(Role::Dim, kept);
  return one.graph.view(one.graph.sum_of_products(left, right, 2), kept, {at[0], at[1], 0});
}

ValueId product(Case& one, DType dtype, const Shape& sizes, int layouts) {
  const ValueId left = factor(one, dtype, sizes, 0, (layouts & 1) != 0);
  return product(one, left, factor(one, dtype, sizes, 1, (layouts & 2) != 0));
}

}  // namespace fusile::gpu
