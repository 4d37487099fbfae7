#pragma once

#include <string>

namespace fusile::cuda {

/// Machine code for exactly one architecture, such as 90 for sm_90. It needs no GPU, and may run on many threads.
/// Throws Error if NVRTC is missing or does not know the architecture.
std::string compile_to_cubin(const std::string& source, int architecture);

/// Such as "13.0". Throws Error if NVRTC is missing.
std::string nvrtc_version();

}  // namespace fusile::cuda
