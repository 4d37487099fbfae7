#pragma once

#include <vector>

#include "kernel/code/builder.h"

namespace fusile::cpu {

/// A CodeBuilder::Expander that spells out every function of floats in arithmetic, for any number of lanes. Each is
/// within 4 units in the last place, and right for NaN, infinities, signed zeros and subnormals. A remainder is exact.
Reg expand_math(CodeBuilder& code, ScalarOp op, const std::vector<Reg>& operands);

}  // namespace fusile::cpu
