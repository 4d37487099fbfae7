#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/llvm/ir_writer.h"
#include "kernel/code/code.h"

namespace fusile::cpu {

/// The operands of the Check that failed.
using FaultDetails = std::array<int64_t, 2>;

/// Runs the tasks in [first_task, end_task), and returns a Fault. `workspace` is the calling thread's alone.
using EntryPoint = int32_t (*)(void* const* buffers, const int64_t* sizes, int64_t first_task, int64_t end_task,
                               std::byte* workspace, int64_t* fault_details);

/// What the local buffers need, in whole cache lines. Small ones lie on the stack, and need none.
int64_t workspace_bytes(const Code& code);

/// Adds `code` to a module, as the EntryPoint `name`. Pointers are typed, which LLVM 14 needs and later ones accept.
void print(const Code& code, const std::string& name, const CpuInfo& processor, IrWriter& ir);

}  // namespace fusile::cpu
