#pragma once

#include "frontend/aten/lowering.h"

namespace fusile::aten {

/// For a product of quantised matrices: a graph around a Dot that computes the same from the call's tensors, in their
/// order. The call stays as the Dot's fallback. Nothing for any other call, or where PyTorch's own kernel is faster.
std::shared_ptr<const Graph> definition_of(Operator call);

}  // namespace fusile::aten
