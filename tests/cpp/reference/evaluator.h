#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "reference/tensor.h"

// The meaning of a graph, computed one node and one element at a time. It is the oracle of the C++ tests.
namespace fusile::reference {

/// The name of the one library call that the evaluator knows. It returns the values of its operand.
constexpr std::string_view kIdentityCall = "identity";

/// The values of the `wanted` nodes, given the inputs by position and the symbolic sizes by id. Throws IndexError for
/// an index out of range, and Error for an integer divided by zero.
std::vector<Values> evaluate(const Graph& graph, std::span<const ValueId> wanted, std::span<const Tensor> inputs,
                             std::span<const int64_t> symbols = {});

/// What the caller of a graph sees once it has run, by position.
struct Outcome {
  std::vector<Values> outputs;
  std::vector<Values> inputs;
};
/// Leaves `inputs` as they are, even those that the signature mutates.
Outcome run(const Graph& graph, std::span<const Tensor> inputs, std::span<const int64_t> symbols = {});

}  // namespace fusile::reference
