#pragma once

#include <cstdint>
#include <string>

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/llvm/ir_writer.h"
#include "kernel/code/code.h"
#include "runtime/cpu/kernel.h"

namespace fusile::cpu {

/// What the local buffers need, in whole cache lines. Small ones lie on the stack, and need none.
int64_t workspace_bytes(const Code& code);

/// Adds `code` to a module, as the EntryPoint `name`. Pointers are typed, which LLVM 14 needs and later ones accept.
void print(const Code& code, const std::string& name, const CpuInfo& processor, IrWriter& ir);

}  // namespace fusile::cpu
