#pragma once

#include "graph/graph.h"

// A *prologue* is the work on a product's factor that is done as the factor is read, so that its result is never
// stored.

namespace fusile {

/// Attention with no more than so many in a head is bound by reading its keys, as in decoding.
constexpr int64_t kFewQueries = 8;

/// A sum of products that is tiled. It reads each element of its factors many times.
inline bool is_blocked_sum(const Node& node) {
  const auto* sum = node.as<op::Reduce>();
  return sum != nullptr && sum->is_dot && !sum->is_gemv;
}

/// Whether it is a cast whose operand is the better one to store.
inline bool widens(const Graph& graph, const Node& node) {
  return node.applies(ScalarOp::Cast) && byte_size(graph[node.operands[0]].dtype) < byte_size(node.dtype);
}

/// Whether the node reads some of its operands many times, as factors that it packs.
inline bool packs_factors(const Node& node) { return is_blocked_sum(node) || node.is<op::Attention>(); }

/// Whether the node is attention that reads each query just once or twice.
bool has_few_queries(const Node& node);

/// Whether most of the value comes from memory, unlike an outer product.
bool is_read_from_memory(const Graph& graph, ValueId value);

/// Whether the value is computed from a narrower one, as a quantised weight is.
bool is_expanded(const Graph& graph, ValueId value);

/// The additions that it takes to compute an element of such a value.
int64_t work_of_expanding(const Graph& graph, ValueId value);

/// By value: the last reduction that reads it, if it exists only within the loops of products, and else -1.
///
/// For a GEMV, such are the steps that compute a weight, unless they would be repeated at too high a cost, and those of
/// the activations that have been spread over the product's domain. For a blocked sum they are what is nearly free
/// while a block is packed: views, widening, padding and the expansion of a quantised weight. For
/// attention with few queries, they are also the steps that compute those, such as a rotary embedding.
std::vector<ValueId> find_streamed(const Graph& graph);

}  // namespace fusile
