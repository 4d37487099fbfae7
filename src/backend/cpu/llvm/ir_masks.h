#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/llvm/ir_writer.h"

// Loads and stores of consecutive elements under a mask that is known only at run time.
namespace fusile::cpu {

/// Their masks fit a general register.
constexpr int kMaxMaskedLanes = 64;

/// Where the processor cannot mask such elements, LLVM tests and moves each lane in code of its own. That is the
/// fastest way for a few lanes, but for many it is slow to compile and to run. NEON masks nothing, so there it is
/// always true.
bool needs_loop(const CpuInfo& processor, int element_bytes, int lanes);

/// The same mask, of which LLVM can prove nothing. It cuts a wide load into registers, and LLVM 19 loads all of a piece
/// if it finds only then that the piece's mask is false.
IrValue opaque_mask(IrWriter& ir, const IrValue& mask);

/// The stack slot that the next two need. It belongs in the function's first block.
void allocate_lanes(IrWriter& ir);
/// They move the whole vector if the mask allows, and else loop over its lanes. `name` is unique in the function.
IrValue load_by_lanes(IrWriter& ir, const IrType& type, const IrValue& pointer, const IrValue& mask, int name);
void store_by_lanes(IrWriter& ir, const IrValue& value, const IrValue& pointer, const IrValue& mask, int name);

}  // namespace fusile::cpu
