#pragma once

#include "graph/builder.h"

namespace fusile {

/// Scales a Dot's sums, adds its addend, and rounds. `addend` gives that, with the sizes and the dtype of the sums.
ValueId finish_product(GraphBuilder& out, const Node& dot, ValueId sums, const auto& addend) {
  using enum ScalarOp;
  const op::Dot& how = *dot.as<op::Dot>();
  const auto number = [&](double value) {
    return out.constant(value, out[sums].dtype, out[sums].device, out[sums].sizes);
  };
  ValueId total = how.alpha == 1 ? sums : out.apply(Mul, {sums, number(how.alpha)});
  if (dot.operands.size() > 2 && how.beta != 0)
    total = how.beta == 1 ? out.apply(Add, {total, addend()}) : out.apply(Fma, {addend(), number(how.beta), total});
  return out.cast(total, dot.dtype);
}

}  // namespace fusile
