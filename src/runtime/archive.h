#pragma once

#include <string>
#include <string_view>

#include "runtime/program.h"

// Programs as bytes, with their machine code. Users' models hold them, so a change to any struct that they list needs a
// new version, and a reader for the old ones.

namespace fusile {

/// With the variants that have been compiled so far. Throws Error if the program calls a library but cuBLAS.
std::string write_program(const Program& program);

/// Needs no compiler. Throws Error if the bytes are damaged.
Program read_program(std::string_view bytes,
                     const std::function<std::unique_ptr<Kernel>(KernelImage)>& load = load_kernel);

}  // namespace fusile
