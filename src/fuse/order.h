#pragma once

#include <vector>

#include "fuse/merge.h"

namespace fusile {

/// The launches, each a list of the fusion's steps, in an order with a lower peak of memory if a clearly better one is
/// found. Otherwise they stay in the order of the user's program, which tends to find its operands in a cache.
std::vector<std::vector<int>> order_for_memory(std::vector<std::vector<int>> launches, const Fusion& fusion,
                                               const Graph& graph, const Layouts& layouts);

}  // namespace fusile
