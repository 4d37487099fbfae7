#pragma once

#include <array>

#include "runtime/kernel.h"

namespace fusile::cpu {

/// Of every x86-64 processor, and of most AArch64 ones.
constexpr int kCacheLineBytes = 64;

/// The operands of the check that failed.
using FaultDetails = std::array<int64_t, 2>;

/// A family's function. It runs the tasks in [first_task, end_task), and returns a Fault. `workspace` is the calling
/// thread's alone.
using EntryPoint = int32_t (*)(void* const* buffers, const int64_t* sizes, int64_t first_task, int64_t end_task,
                               std::byte* workspace, int64_t* fault_details);

/// Where one of `shares` nearly equal runs of tasks starts. A task may write as little as one element, so long runs
/// start on cache lines of such elements.
int64_t first_task_of(int64_t share, int64_t shares, int64_t tasks);

/// Asks Linux to save AMX's registers for this process, without which an instruction that uses them is fatal.
bool may_use_tiles();

std::unique_ptr<Kernel> load(KernelImage image);

}  // namespace fusile::cpu
