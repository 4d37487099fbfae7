#pragma once

#include <span>

#include "kernel/code/builder.h"

namespace fusile {

/// ScalarOp::Threefry as additions, rotations and exclusive ors.
Reg threefry(CodeBuilder& code, std::span<const Reg> operands);

}  // namespace fusile
