#pragma once

#include <optional>

#include "graph/graph.h"

namespace fusile {

/// Makes one matrix product of a batch of them that share their second factor, if it is worth chunking or reads one
/// that is. Nothing if there is none.
std::optional<Graph> with_batches_as_rows(const Graph& graph);

}  // namespace fusile
