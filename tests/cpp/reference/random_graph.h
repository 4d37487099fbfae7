#pragma once

#include <vector>

#include "graph/graph.h"
#include "reference/dice.h"
#include "reference/tensor.h"

namespace fusile::reference {

struct RandomGraph {
  Graph graph;
  /// Its symbolic sizes, by id.
  std::vector<Expr> symbols;
};

/// A library call whose one result equals its one operand.
struct IdentityCall {
  std::shared_ptr<const LibraryCall> callee;
  bool aliases = false;
  bool has_effects = false;
};

/// A graph of any primitives, with a signature. It makes no library calls but `calls`, and no input makes it fault.
RandomGraph random_graph(uint64_t seed, Device device = {}, std::vector<IdentityCall> calls = {},
                         bool has_products = false);

/// The graph and a copy of it with inputs of its own, so that each kernel has a look-alike to share a launch with.
Graph twice(Graph graph);

/// The hints of `symbols`, and other values within their ranges that keep tensors about as small.
Numbers hints_of(const std::vector<Expr>& symbols);
Numbers random_values(const std::vector<Expr>& symbols, Dice& dice);

/// Mostly modest numbers, with the dtype's extremes, zeros, infinities and NaN in some tensors.
void fill_randomly(const Tensor& tensor, Dice& dice);
/// One filled tensor for each Input node, by position. With `misaligned`, some start at odd addresses.
std::vector<Tensor> random_inputs(const Graph& graph, std::span<const int64_t> symbols, Dice& dice,
                                  bool misaligned = false);

}  // namespace fusile::reference
