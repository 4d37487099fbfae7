#pragma once

#include "frontend/aten/lowering.h"

// Operators on complex tensors, which kernels see as pairs of reals.
namespace fusile::aten {

bool has_complex_lowering(std::string_view name);

/// As `lower`, but a complex result has two values in a row: its real part and its imaginary one.
std::optional<std::vector<ValueId>> lower_complex(GraphBuilder& graph, const Operator& call);

/// The parts side by side, along a further dimension.
ValueId interleave(GraphBuilder& graph, ValueId real, ValueId imaginary);

}  // namespace fusile::aten
