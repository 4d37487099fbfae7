#pragma once

#include "frontend/torch/import/symbols.h"
#include "graph/builder.h"

namespace fusile::torch {

struct PassedNumber {
  ValueId value;
  Expr magnitude_bits;  ///< of a Python float, as in aten::Tensor
};

/// Makes a number that the host holds a 0-d value on `device`, with no copy and no synchronisation: a step reads its
/// bits into sizes, which kernels take as parameters. `number` is a 0-d CPU tensor, or an opaque Python float.
PassedNumber pass_as_parameters(GraphBuilder& graph, Symbols& symbols, ValueId number, Device device);

}  // namespace fusile::torch
