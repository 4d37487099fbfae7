#pragma once

#include "frontend/aten/value.h"

// Kernels only move 8-bit floats. Conversions are spelled out in integer arithmetic, which suits every device.
namespace fusile::aten {

/// The float32 that holds the same number.
Value from_float8(Value x);
/// Rounds to nearest even. E4M3 has no infinity: what overflows it gives NaN, or with `saturates` its largest number.
Value to_float8(Value x, DType dtype, bool saturates);

}  // namespace fusile::aten
