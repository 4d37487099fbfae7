#pragma once

#include "graph/graph.h"

namespace fusile::aten {

/// Has 2-d convolutions take and give their images with the channels innermost, and has what is computed between them
/// follow. Libraries work in that layout, and would otherwise convert on the way in and again on the way out. What the
/// caller and other library calls see does not change, and kernels convert for them as they store.
void prefer_channels_last(Graph& graph);

/// Whether the memory that `value` is computed from has its channels innermost, or will if convolutions are converted.
bool is_likely_channels_last(const Graph& graph, ValueId value);

}  // namespace fusile::aten
