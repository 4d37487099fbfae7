#pragma once

#include <deque>
#include <span>
#include <vector>

#include "runtime/script.h"
#include "runtime/variants.h"

namespace fusile {

/// Runs a script once, as `Program::run` describes. `kernels` are indexed by `Script::Launch::source`.
std::vector<Handle> execute(const Script& script, const std::deque<Variants>& kernels, Host& host,
                            std::vector<Handle> inputs, std::span<int64_t> sizes);

}  // namespace fusile
