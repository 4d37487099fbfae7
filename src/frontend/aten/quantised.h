#pragma once

#include "frontend/aten/lowering.h"

namespace fusile::aten {

/// A graph around a Dot that computes what a call does, from the call's tensors in their order.
struct Definition {
  std::shared_ptr<const Graph> graph;
  bool is_faster;  ///< than PyTorch's own kernel, as a GEMV
};

/// For a product of quantised matrices, whose call stays as the Dot's fallback. Nothing for any other call, nor for one
/// that eager may refuse.
std::optional<Definition> definition_of(Operator call);

}  // namespace fusile::aten
