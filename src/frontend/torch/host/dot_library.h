#pragma once

#include <memory>

#include "graph/dot.h"

namespace fusile::torch {

/// PyTorch's matrix products and convolutions, under its present settings. Only this call needs the GIL.
std::shared_ptr<const DotLibrary> pytorch_dots();

}  // namespace fusile::torch
