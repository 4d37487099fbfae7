#pragma once

#include <memory>

#include "kernel/target.h"

namespace fusile::gpu {

/// The back end for one NVIDIA GPU. Throws Error if the driver or the device cannot be found.
std::shared_ptr<const Target> make_target(int device_index);

}  // namespace fusile::gpu
