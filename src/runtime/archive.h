#pragma once

#include <string>
#include <string_view>

#include "runtime/program.h"

// Programs as bytes. They hold machine code for this kind of machine, and only this build of Fusile reads them.

namespace fusile {

/// First compiles each kernel's general variant, so that the bytes serve any call. Throws Error if the program calls a
/// library.
std::string write_program(const Program& program);

/// Needs no compiler. Throws Error if the bytes are damaged.
Program read_program(std::string_view bytes,
                     const std::function<std::unique_ptr<Kernel>(KernelImage)>& load = load_kernel);

}  // namespace fusile
