#pragma once

#include <memory>

#include "kernel/target.h"

namespace fusile::gpu {

/// The CUDA back end, with the source that it generates compiled for the host and run on host memory. A misaligned
/// access, a divergent barrier and a failed assertion are all errors, and sanitizers apply if the tests have them.
///
/// The host compiler starts when a kernel first runs, and takes all that are waiting: compile many, then run them.
std::shared_ptr<const Target> make_emulator();

}  // namespace fusile::gpu
