#pragma once

#include "graph/graph.h"

namespace fusile {

/// An index that passes through a shuffle or a reflection is used more than once in the next, so a chain of such views
/// grows exponentially. No index passes through views whose growths multiply to more than this.
constexpr int kMaxIndexGrowth = 256;

/// How many times larger an index may get by passing through `map`. It stops counting soon past the limit.
int index_growth(const Shape& map);
/// The same for the way from a node to its operands.
int index_growth(const Node& node);

}  // namespace fusile
