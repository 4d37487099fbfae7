#pragma once

#include <memory>

#include "cpu/processor.h"
#include "kernel/target.h"

namespace fusile::cpu {

/// The back end for a processor whose code this process can run.
std::shared_ptr<const Target> make_target(Processor processor = host_processor());

}  // namespace fusile::cpu
