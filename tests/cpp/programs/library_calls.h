#pragma once

#include <vector>

#include "reference/random_graph.h"

namespace fusile {

/// Library calls that return a new tensor, fill the one that they are handed, or return their operand.
std::vector<reference::IdentityCall> identity_calls();

}  // namespace fusile
