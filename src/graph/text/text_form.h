#pragma once

#include <map>

#include "graph/graph.h"

// Graphs as users store them. docs/reference/graph-text.md gives the format.

namespace fusile {

/// A graph is written in the oldest version that can hold it.
constexpr int kTextVersion = 3;
constexpr size_t kMaxTextBytes = size_t{16} << 20;

std::string write_graph(const Graph& graph);

/// The symbolic sizes that the graph mentions, by id.
std::map<int, Expr> sizes_in(const Graph& graph);

/// A verified graph, whose calls have no callee and whose dots no fallback. Throws Error with a message that starts
/// "name:line:column: ". `examples`, by id, replace those of the symbolic sizes.
Graph read_graph(std::string_view source, std::string_view name, const std::map<int, int64_t>& examples = {});

}  // namespace fusile
