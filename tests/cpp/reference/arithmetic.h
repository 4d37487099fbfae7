#pragma once

#include <array>

#include "graph/scalar.h"

namespace fusile::reference {

/// One operation on plain numbers. `from` is the dtype of the last operand, and unused operands repeat it.
Scalar compute(ScalarOp op, const std::array<Scalar, 3>& operands, DType from, DType to);

}  // namespace fusile::reference
