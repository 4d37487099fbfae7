#pragma once

#include "backend/cpu/schedules/matmul/blocking.h"

namespace fusile::cpu {

// The rest of the body, in vectors along the dimension that its results are stored along. Each product has a buffer of
// sums, as [row][column].

/// For one strip, whose sums start at `first`.
void emit_strip_epilogue(CodeBuilder& code, const Blocking& blocking, const Block& block, const Expr& strip,
                         std::span<const int> sums, const Expr& first);

/// For the whole block.
void emit_transposed_epilogue(CodeBuilder& code, const Blocking& blocking, const Block& block, std::vector<int> sums);

}  // namespace fusile::cpu
