#include "fuse/canonical.h"

#include <algorithm>
#include <numeric>

#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

/// What a node does, whatever its sizes and numbers. Look-alikes must order their outputs alike to share code.
std::string outline(const Node& node) {
  const auto* apply = node.as<op::Apply>();
  return text(node.op.index(), node.dtype, apply != nullptr ? info(apply->op).name : "");
}

std::string portrait(const Node& node) {
  const auto* input = node.as<op::Input>();
  return input != nullptr ? text(node.dtype, join(node.sizes), ';', join(input->strides)) : describe(node);
}

/// A hash for each output of all that it is made of, and of how its operands are used elsewhere in the group.
std::vector<uint64_t> output_colours(const Group& group, bool with_numbers) {
  const Graph& graph = group.graph;
  const std::hash<std::string> hash;
  std::vector<uint64_t> colours;
  for (const Node& node : graph.nodes) colours.push_back(hash(with_numbers ? portrait(node) : outline(node)));
  for (const Group::Output& output : group.outputs)
    colours[output.value] = mix(colours[output.value], with_numbers ? hash(join(output.strides)) : 1);

  const auto absorb_operands = [&] {
    for (ValueId value = 0; value < graph.size(); ++value) {
      for (const ValueId operand : graph[value].operands) colours[value] = mix(colours[value], colours[operand]);
    }
  };
  const auto absorb_users = [&] {
    // Users have no order, so their hashes are summed.
    std::vector<uint64_t> users(graph.size());
    for (ValueId value = graph.size() - 1; value >= 0; --value) {
      colours[value] = mix(colours[value], users[value]);
      for (size_t k = 0; k < graph[value].operands.size(); ++k)
        users[graph[value].operands[k]] += mix(colours[value], k);
    }
  };
  // Each round tells apart outputs that look alike one step further through their neighbours.
  absorb_operands();
  for (size_t round = 1; round < std::min<size_t>(group.outputs.size(), 8); ++round) {
    absorb_users();
    absorb_operands();
  }
  std::vector<uint64_t> result;
  for (const Group::Output& output : group.outputs) result.push_back(colours[output.value]);
  return result;
}

/// Copies nodes depth first, operands in order.
struct Renamer {
  const Extract& source;
  Extract result = {};
  std::vector<ValueId> renamed = std::vector<ValueId>(source.group.graph.size(), -1);

  ValueId copy(ValueId value) {
    if (renamed[value] >= 0) return renamed[value];
    Node node = source.group.graph[value];
    for (ValueId& operand : node.operands) operand = copy(operand);
    if (auto* input = std::get_if<op::Input>(&node.op)) {
      result.buffers.push_back(source.buffers[input->position]);
      input->position = static_cast<int>(result.buffers.size()) - 1;
    }
    result.group.graph.nodes.push_back(std::move(node));
    return renamed[value] = result.group.graph.size() - 1;
  }
};

}  // namespace

void order_canonically(Extract& extract) {
  const std::vector<Group::Output>& outputs = extract.group.outputs;
  std::vector<int> order(outputs.size());
  std::iota(order.begin(), order.end(), 0);
  if (outputs.size() > 1) {
    const std::vector<uint64_t> coarse = output_colours(extract.group, false);
    const std::vector<uint64_t> fine = output_colours(extract.group, true);
    std::ranges::stable_sort(order, {}, [&](int output) { return std::pair(coarse[output], fine[output]); });
  }
  Renamer renamer{extract};
  Extract& result = renamer.result;
  for (const int output : order)
    result.group.outputs.push_back({renamer.copy(outputs[output].value), outputs[output].strides});
  for (const int output : order)
    result.buffers.push_back(extract.buffers[extract.buffers.size() - outputs.size() + output]);
  extract = std::move(result);
}

void renumber_sizes(Extract& extract) {
  Group& group = extract.group;
  const Replacer renumber = [&](const Expr& variable) -> std::optional<Expr> {
    if (variable.role() != Role::Size) return {};
    const auto id = static_cast<int>(std::ranges::find(extract.sizes, variable) - extract.sizes.begin());
    if (id == extract.sizes.size()) {
      extract.sizes.push_back(variable);
      group.sizes.push_back(Expr::size(id, variable.range(), variable.hint()));
    }
    return group.sizes[id];
  };
  const auto rewrite = [&](Expr& expr) { expr = substitute(expr, renumber); };
  for (Node& node : group.graph.nodes) for_each_expr(node, rewrite);
  for (Group::Output& output : group.outputs) {
    std::ranges::for_each(output.strides, rewrite);
    for (auto& overlap : output.overlaps) rewrite(overlap.distance);
  }
}

}  // namespace fusile
