#pragma once

#include <string>

namespace fusile::gpu {

/// The newest architecture that NVRTC knows, up to this one: 90 for sm_90. Throws Error if the GPU is too old.
int compiled_architecture(int architecture);

/// Machine code for that architecture or, if NVRTC does not know it, PTX that the driver finishes. It needs no GPU,
/// and may run on many threads. Throws Error if NVRTC is missing.
std::string compile_module(const std::string& source, int architecture);

/// Such as "13.0". Throws Error if NVRTC is missing.
std::string nvrtc_version();

/// As `GpuInfo::makes_tensor_maps`. Before CUDA 12.5, `tensormap.replace` counted strides in other units.
bool compiles_tensor_maps(int architecture);

}  // namespace fusile::gpu
