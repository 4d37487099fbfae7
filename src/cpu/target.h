#pragma once

#include <memory>

#include "kernel/target.h"

namespace fusile::cpu {

/// The back end for the processor that this process runs on.
std::shared_ptr<const Target> make_target();

}  // namespace fusile::cpu
