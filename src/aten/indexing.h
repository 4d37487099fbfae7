#pragma once

#include "aten/value.h"

namespace fusile::aten {

/// `result[i] = source[i with indices[i] along dim]`, for indices of the source's rank. None may be negative.
Value gather_along(Value source, int dim, Value indices);
/// `source` with dimension `dim` replaced by the dimensions of `indices`. None may be negative.
Value look_up(Value source, int dim, Value indices);

}  // namespace fusile::aten
