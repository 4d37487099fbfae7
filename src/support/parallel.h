#pragma once

#include <cstddef>
#include <functional>

namespace fusile {

/// Called now and then on the thread that is compiling. It may throw, to end the compilation.
using Interruption = std::function<void()>;

/// Calls `work` for each number below `count`, on as many threads as there are cores, and returns when all have ended.
void run_in_parallel(size_t count, const std::function<void(size_t)>& work, const Interruption& interruption);

}  // namespace fusile
