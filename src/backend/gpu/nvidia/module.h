#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/gpu/nvidia/driver.h"
#include "backend/gpu/target.h"

namespace fusile::gpu {

/// Loads a cubin or PTX. The code is dead once the last copy of the result is gone, unless it was ever launched into a
/// CUDA graph, which may be replayed at any time.
Module load_module(const std::shared_ptr<const Context>& context, const std::string& image,
                   const std::vector<Entry>& entries);

/// If there are more than `tolerated`, waits for their devices and unloads them all. That would break a capture, so it
/// cannot be left to a destructor, which a garbage collector may call at any time.
void unload_dead_modules(size_t tolerated);

}  // namespace fusile::gpu
