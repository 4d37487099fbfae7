#pragma once

#include <string_view>

#include "fusile/model.h"

// NumPy's .npy files. NumPy lacks bfloat16 and the 8-bit floats, so float32 stands for those.

namespace fusile::cli {

/// An array that owns a copy of the elements. Float32 is rounded to `wanted`, if NumPy lacks that. Throws Error.
Array read_npy(std::string_view file, DType wanted);
/// Of a row-major array.
std::string write_npy(const Array& array);

}  // namespace fusile::cli
