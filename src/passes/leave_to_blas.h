#pragma once

#include "graph/graph.h"

namespace fusile {

/// For export to a GPU: makes cuBLAS the fallback of each matrix product that has none, since the runtime can call
/// that. It needs nothing that graph text leaves out. `select_implementations` still decides.
Graph& leave_to_blas(Graph& graph);

bool falls_back_to_blas(const op::Dot& dot);

}  // namespace fusile
