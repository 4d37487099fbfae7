#pragma once

#include <memory>

#include "runtime/gpu/driver.h"

namespace fusile::gpu {

/// Loads cubins and PTX. The code is dead once the last copy of its Module is gone, unless it was ever launched into a
/// CUDA graph, which may be replayed at any time.
Loader driver_loader(std::shared_ptr<const Context> context);

/// If there are more than `tolerated`, waits for their devices and unloads them all. That would break a capture, so it
/// cannot be left to a destructor, which a garbage collector may call at any time.
void unload_dead_modules(size_t tolerated);

}  // namespace fusile::gpu
