#pragma once

#include "lower.h"

namespace fusile {

/// The back end for a device of this machine. It is made on first use, and lasts as long as the process.
std::shared_ptr<const Target> native_target(Device device);

/// Frees the CPU's idle temporaries, and the GPU code of programs that are gone.
void release_unused_memory();

/// Makes a graph's plan, as `make_plan` does.
using Planner = std::function<Plan(Graph graph, const CompileOptions& options)>;

/// Compiles a graph, whose signature is complete. An InternalError names a file with the graph.
CompiledProgram compile(Graph graph, const CompileOptions& options = {native_target},
                        const Planner& planner = make_plan);

}  // namespace fusile
