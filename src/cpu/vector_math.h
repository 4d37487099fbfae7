#pragma once

#include <vector>

#include "kernel/code_builder.h"

namespace fusile::cpu {

/// A CodeBuilder::Expander that spells out the common float32 functions in arithmetic, for any number of lanes. Each is
/// within 4 units in the last place, and right for NaN, infinities, signed zeros and subnormals.
Reg expand_math(CodeBuilder& code, ScalarOp op, const std::vector<Reg>& operands);

}  // namespace fusile::cpu
