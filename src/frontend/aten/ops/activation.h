#pragma once

#include "frontend/aten/value.h"

namespace fusile::aten {

/// The share of a standard normal distribution that lies below `x`.
Value normal_share(Value x);

}  // namespace fusile::aten
