#pragma once

#include <memory>

#include "graph/graph.h"
#include "runtime/program.h"

namespace fusile {

/// The back end for a device of this machine. It is made on first use, and lasts as long as the process.
std::shared_ptr<const Target> native_target(Device device);

/// Frees the CPU's idle temporaries, and the GPU code of programs that are gone.
void release_unused_memory();

/// Makes a graph's plan, as `make_plan` does.
using Planner = std::function<Plan(Graph graph, const Targets& targets)>;

/// Writes the graph to a file, and says that `fusile <command> <file>` reproduces the error.
InternalError with_reproduction(const InternalError& error, const Graph& graph, std::string_view command);

/// Compiles a graph, whose signature is complete, into a program. An InternalError names a file with the graph.
Program compile(
    const Graph& graph, const Targets& targets = native_target, const Interruption& interruption = [] {},
    const Planner& planner = make_plan);

}  // namespace fusile
