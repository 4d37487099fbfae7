#pragma once

#include <cstddef>
#include <functional>

namespace fusile {

/// Called now and then on the thread that is compiling. It may throw, to end the compilation.
using Interruption = std::function<void()>;

/// How many cores this thread may run on.
int available_cores();

/// Calls `work` for each number below `count`, and returns when all have ended. It is for compiling: the threads, one
/// for each core, have large stacks and the default floating-point mode, and no `fork` happens during a call of `work`.
void run_in_parallel(
    size_t count, const std::function<void(size_t)>& work, const Interruption& interruption = [] {});

/// Runs work that recurses as deep as a graph is long: here, or on another thread if this one's stack is small.
void with_large_stack(const std::function<void()>& work);

}  // namespace fusile
