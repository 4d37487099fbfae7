#pragma once

#include <set>

#include "fuse/plan/plan.h"
#include "runtime/program.h"
#include "support/parallel.h"

namespace fusile {

/// A program that compiles further variants as calls need them, and what reports say of it.
struct CompiledProgram : Program {
  /// What one step does for arguments like the example's.
  struct Step {
    const KernelImage* image;  ///< owned by the program, or null for a library call
    std::vector<std::string> ops;
    std::vector<int> origins;
    std::set<size_t> follows = {};  ///< the steps that wrote what it reads
    Device device = {};
    double bytes = 0;
    /// Why it is left to a library. Empty for a kernel, and for the program's own bookkeeping.
    std::string reason = {};
  };

  std::vector<Step> report;
  std::vector<RefusedFusion> refusals;
  std::shared_ptr<const Graph> graph;  ///< the plan's

  /// What the host must run first, and whose outputs it passes as further inputs.
  struct Hoisted : HoistedGraph {
    std::shared_ptr<const CompiledProgram> program;
  };
  std::optional<Hoisted> hoisted = {};
};

/// Schedules and compiles the kernels that the hints of the sizes call for, in parallel.
CompiledProgram compile_kernels(const Plan& plan, ExecutionPlan execution, const Targets& targets,
                                const Interruption& interruption);

}  // namespace fusile
