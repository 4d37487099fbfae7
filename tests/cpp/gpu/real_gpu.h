#pragma once

#include <memory>

#include "kernel/target.h"

namespace fusile::gpu {

/// The back end for the first GPU, made to take host memory as the emulator does: each run copies its buffers to the
/// device and back. Throws Error if there is no GPU.
std::shared_ptr<const Target> make_real_gpu();

}  // namespace fusile::gpu
