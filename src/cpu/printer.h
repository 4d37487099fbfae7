#pragma once

#include <cstdint>
#include <string>

#include "cpu/ir_writer.h"
#include "cpu/processor.h"
#include "kernel/code.h"

namespace fusile::cpu {

/// Runs the tasks in [first_task, end_task), and returns a Fault.
using EntryPoint = int32_t (*)(void* const* buffers, const int64_t* sizes, int64_t first_task, int64_t end_task);

/// Adds `code` to a module, as the EntryPoint `name`. Pointers are typed, which LLVM 14 needs and later ones accept.
void print(const Code& code, const std::string& name, const Processor& processor, IrWriter& ir);

}  // namespace fusile::cpu
