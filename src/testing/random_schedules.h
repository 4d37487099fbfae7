#pragma once

#include <memory>

#include "kernel/target.h"

namespace fusile {

/// For tests: `target`, except that `seed` picks each kernel's schedule from all that are legal, and the costs that
/// fusion weighs. Small tensors then reach the plans and schedules of large ones.
/// A schedule of the given `kind` is taken wherever one is legal.
std::shared_ptr<const Target> with_random_schedules(const std::shared_ptr<const Target>& target, uint64_t seed,
                                                    std::string kind = {});

}  // namespace fusile
