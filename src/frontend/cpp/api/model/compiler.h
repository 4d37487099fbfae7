#pragma once

#include "model/package.h"

namespace fusile {

/// Empty in libfusile_runtime, which is all that tells its Model from that of libfusile.
model::Compiler compiler_of_models();

}  // namespace fusile
