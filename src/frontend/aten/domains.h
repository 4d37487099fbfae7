#pragma once

#include "frontend/aten/lowering.h"

namespace fusile::aten {

/// False for a call that eager may refuse, though tracing lets it pass. ATen then makes it, and raises its own error.
bool is_in_domain(const Operator& call);

}  // namespace fusile::aten
