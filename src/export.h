#pragma once

#include "lower.h"
#include "model/manifest.h"

// Graphs for a model's file. They run with no library but cuBLAS, and with no compiler for further variants.

namespace fusile {

/// Moves every value of the graph to `device`.
Graph moved_to(Graph graph, Device device);

/// The processor that kernels are compiled for.
struct ExportTarget {
  std::string name;    ///< of an instruction set or of a GPU's architecture. If it is empty, the CPU itself.
  int cores = 0;       ///< that its work is cut up for, or 0 for those of this machine
  Device device = {};  ///< of this machine. A GPU lends its description if it has that architecture.
};

/// The targets for such a device, each with whether it runs that. Of those that it does, the best is first.
std::vector<std::pair<std::string, bool>> export_targets(Device device);

/// A graph after all passes that depend on its weights. What depends on those alone has become further invariant
/// inputs, so a file need hold only these, in the layout that the first target reads.
struct FrozenGraph {
  Graph graph;
  std::optional<HoistedGraph> hoisted;
};

/// All of the graph moves to the target's device. What is left to a library is among its nodes: a Call, or a Dot with a
/// fallback.
FrozenGraph freeze_for(const ExportTarget& target, Graph graph, const Interruption& interruption);

/// Kernels for the target that the graph was frozen for.
model::Kernels compile_frozen(const ExportTarget& target, Graph graph, const Interruption& interruption);
/// Kernels for any other, from the frozen graph's text. They may lay its weights out anew.
model::Kernels compile_for(const ExportTarget& target, std::string_view graph, const Interruption& interruption);
/// The same, as a `model::Compiler`.
model::Kernels compile_exported(std::string_view graph, const std::string& target, Device device);

}  // namespace fusile
