#pragma once

#include <span>
#include <vector>

#include "fuse/merge.h"

namespace fusile {

/// A bundle, and its arguments.
struct Bundled {
  Bundle bundle;
  std::vector<Place> buffers = {};
  std::vector<Expr> sizes = {};
};

/// Sorts independent kernels into families.
Bundled bundle_up(std::span<const FusedStep> members);

}  // namespace fusile
