#pragma once

#include "graph/builder.h"

namespace fusile {

/// A graph that is being copied node by node, so that a pass can put others in the place of some.
class Rewriter : public GraphBuilder {
 public:
  /// Gives what stands in for the old graph's `value`, or nothing to keep it. `node` is it, with its operands renamed.
  /// What is added meanwhile is credited to the same operator.
  using Replace = std::function<std::optional<ValueId>(Rewriter& out, ValueId value, Node& node)>;

  /// `order` lists the values to copy, operands before their users. Without it, all keep theirs.
  static Graph run(const Graph& graph, const Replace& replace, const std::vector<ValueId>& order = {});

  /// The new name of an earlier value.
  ValueId renamed(ValueId old) const { return renamed_[old]; }

  /// Copies in a region over the operands of one of the old graph's nodes, and returns its outputs.
  std::vector<ValueId> inline_region(const Graph& region, const Node& old);

 private:
  using GraphBuilder::GraphBuilder;

  std::vector<ValueId> renamed_;
};

Graph without_dead_nodes(const Graph& graph);

}  // namespace fusile
