#pragma once

#include "backend/cpu/llvm/ir_writer.h"

// The instructions of backend/cpu/atoms.h in LLVM IR.
namespace fusile::cpu {

IrValue write_dot_words(IrWriter& ir, const ins::DotWords& dot, const IrValue& sums, const IrValue& left,
                        const IrValue& right);

/// `memory` is a pointer and a pitch in bytes, for the kinds that have those.
void write_square(IrWriter& ir, const ins::Square& square, const std::vector<IrValue>& memory);

/// A thread's squares have the shape that it last asked for, and libraries ask for others. So each function asks first.
void configure_squares(IrWriter& ir);
/// Until then, the system saves 8 KB more whenever it switches threads.
void release_squares(IrWriter& ir);

}  // namespace fusile::cpu
