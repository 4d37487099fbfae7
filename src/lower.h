#pragma once

#include <set>

#include "codegen/compiled_program.h"
#include "fusile/basics.h"
#include "passes/passes.h"

namespace fusile {

struct CompileOptions {
  Targets targets;
  Interruption interruption = [] {};
  Matmul matmul = Matmul::Auto;
  /// Whether FUSILE_DUMP applies. Tuning makes hundreds of plans that never run.
  bool dumps = true;
  /// The positions of inputs that a call may be the last to use, as a backward is of what the forward saved.
  std::set<int> donated = {};
};

/// The passes over the graph. What they hoist is detached from it.
std::optional<HoistedGraph> optimise(Graph& graph, FusionPolicy& policy, const CompileOptions& options);
/// From there to a plan.
Plan plan_optimised(Graph& graph, FusionPolicy& policy, const CompileOptions& options);

/// Both, which is all passes up to a plan. `policy` has the last word on their choices.
Plan make_plan_with(FusionPolicy& policy, Graph graph, const CompileOptions& options);
/// The same, by the cost model alone.
Plan make_plan(Graph graph, const CompileOptions& options);

/// The passes that follow, which tuning leaves out.
CompiledProgram make_program(Plan plan, const CompileOptions& options);

/// Writes the graph to a file, and says that `fusile <command> <file>` reproduces the error.
InternalError with_reproduction(const InternalError& error, const Graph& graph, std::string_view command);

}  // namespace fusile
