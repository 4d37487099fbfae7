#pragma once

#include <functional>

namespace fusile {

/// Calls `work(i)` for each i below `count`, on the caller's thread and on a pool that lasts as long as the process. A
/// caller that finds the pool busy does all of its own work. `work` must not throw.
void run_on_thread_pool(int count, const std::function<void(int)>& work);

}  // namespace fusile
