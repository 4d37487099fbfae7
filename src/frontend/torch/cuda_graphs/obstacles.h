#pragma once

#include "frontend/torch/function.h"

// What a CUDA graph can stand in for.
namespace fusile::torch {

/// The first GPU that the program uses.
std::optional<Device> device_to_capture(const Program& program);

/// Why replaying the launches of one call would not be the same as making the next.
std::optional<std::string> obstacle_to_capture(const CompiledProgram& program, const Signature& signature,
                                               Device device);

/// The inputs that no copy can stand in for: they are written, or more of their storage is seen than they cover.
std::set<size_t> pinned_inputs(const Graph& graph);

}  // namespace fusile::torch
