#pragma once

#include "codegen/compiled_program.h"

namespace fusile {

/// Compiles enough variants that no call needs another. Beside the example's, a kernel gets one that assumes just what
/// holds at all sizes, the same with 32-bit indices where those pay, and one more if an input may be `unaligned`.
void compile_for_all_sizes(
    const Program& program, const std::set<int>& unaligned, const Interruption& interruption = [] {});

}  // namespace fusile
