#pragma once

#include "passes/attention_match.h"

namespace fusile {

/// A value at an index, which is in the variables of the scores' dimensions.
struct Element {
  ValueId value;
  Shape index;
  bool operator==(const Element&) const = default;
};

inline Element operand_of(const Graph& graph, const Element& element, int position) {
  const Node& node = graph[element.value];
  return {node.operands[position], operand_index(graph, node, position, element.index)};
}

/// Completes the match with a region that makes the score from those products, and with its operands. Nothing if a
/// product is not of queries and keys.
std::optional<AttentionMatch> with_score_region(const Graph& graph, AttentionMatch match, std::vector<ValueId> products,
                                                const Element& score,
                                                const std::optional<AttentionMatch::Operand>& values);

}  // namespace fusile
