// With invariant weights w [768, 768] and b [768] in bfloat16, and an input x:
//
//     y = x * w.softmax(0).t() + b.cos()
//
// the softmax and the cosine are hoisted, as the last invariant values that are worth keeping. The transpose and the
// broadcast of b are views, which cost nothing, and the casts to float32 would only double what each call must load.

#include <algorithm>
#include <map>

#include "graph/rewrite.h"
#include "passes/passes.h"

namespace fusile {
namespace {

/// A result that is much larger than what it is made from is cheaper to make again than to keep and load.
constexpr int64_t kMostGrowth = 2;
constexpr int64_t kSmallBytes = 1 << 20;

bool is_view(const Node& node) { return node.is<op::View>() || node.is<op::Reinterpret>(); }

/// By invariant value: the bytes of the largest input that it is made from, or of all that it joins. 0 if there is
/// none.
std::vector<int64_t> source_bytes(const Graph& graph, const std::vector<bool>& invariant) {
  std::vector<int64_t> bytes(graph.size());
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (!invariant[value]) continue;
    if (node.is<op::Input>()) bytes[value] = node.hinted_bytes();
    for (const ValueId operand : node.operands)
      bytes[value] = node.is<op::Cat>() ? bytes[value] + bytes[operand] : std::max(bytes[value], bytes[operand]);
  }
  return bytes;
}

/// By invariant value: whether elementwise work has made it from stored integers, as `codes & 15` is made. Each such
/// value may be as small as the codes, while all that are made from them are larger together.
std::vector<bool> find_decoded(const Graph& graph, const std::vector<int64_t>& sources) {
  std::vector<bool> is_from_codes(graph.size());
  std::vector<bool> is_decoded(graph.size());
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (node.is<op::Input>()) is_from_codes[value] = is_integer(node.dtype);
    if (!is_view(node) && !node.is<op::Apply>() && !node.is<op::Gather>() && !node.is<op::Cat>()) continue;
    const ValueId largest = std::ranges::max(node.operands, {}, [&](ValueId operand) { return sources[operand]; });
    is_from_codes[value] = is_from_codes[largest];
    is_decoded[value] = node.is<op::Apply>() ? is_from_codes[largest] : is_decoded[largest];
  }
  return is_decoded;
}

/// By value: whether the caller may get its memory, and write to it.
std::vector<bool> find_exposed(const Graph& graph) {
  std::vector<bool> exposed(graph.size());
  for (const GraphSignature::Output& output : graph.signature.outputs) exposed[output.value] = true;
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    const bool aliases = node.is<op::Result>() && node.as<op::Result>()->may_alias;
    if (!aliases && !(exposed[value] && is_view(node))) continue;
    for (const ValueId operand : aliases ? graph[node.operands[0]].operands : node.operands) exposed[operand] = true;
  }
  return exposed;
}

/// The layout that its users expect, if it has no gaps.
Shape kept_strides(const Node& node) {
  std::optional<Shape> strides = node.is<op::Result>() ? node.as<op::Result>()->strides : node.eager_strides;
  return strides && is_dense(node.sizes, *strides) ? *strides : contiguous_strides(node.sizes);
}

/// The strides of the copy that `user` needs of its operand, if that is a view which it cannot read as it lies.
std::optional<Shape> strides_of_copy(const Graph& graph, const Node& user, size_t operand) {
  const Node& view = graph[user.operands[operand]];
  const auto* product = user.as<op::Dot>();
  if (!view.is<op::View>() || (product == nullptr && !user.is<op::Call>())) return {};
  const std::optional<Shape> wanted = product == nullptr  ? user.as<op::Call>()->operand_strides[operand]
                                      : product->fallback ? product->fallback->operand_strides[operand]
                                                          : view.eager_strides;
  if (!wanted || !is_dense(view.sizes, *wanted)) return {};
  const Node& base = graph[view.operands[0]];
  const Shape own = base.is<op::Input>() ? base.as<op::Input>()->strides : kept_strides(base);
  const Expr drift = dot(view.as<op::View>()->map, own) - dot(index_variables(Role::Dim, view.sizes), *wanted);
  return drift.mentions(Role::Dim) ? wanted : std::nullopt;
}

bool is_worth_keeping(const Node& node, int64_t sources) {
  if (sources == 0 || node.is<op::Input>() || node.is<op::Updates>() || node.is<op::Call>()) return false;
  // Eager would make such a value too. Any other is a step within one of the user's operators.
  const bool is_operators_result =
      node.eager_strides || node.is<op::Result>() || node.is<op::Dot>() || accumulates(node);
  return node.hinted_bytes() <= (is_operators_result ? std::max(kSmallBytes, kMostGrowth * sources) : sources);
}

/// The invariant values that the rest of the graph is to be handed, each with its strides.
std::map<ValueId, Shape> choose_hoisted(const Graph& graph, const Targets& targets) {
  const std::vector<bool> invariant = find_invariant(graph);
  const std::vector<int64_t> sources = source_bytes(graph, invariant);
  const std::vector<bool> is_decoded = find_decoded(graph, sources);
  const std::vector<bool> exposed = find_exposed(graph);
  const std::vector<int> uses = count_uses(graph);
  std::vector<bool> is_needed(graph.size());
  std::vector<bool> is_filters(graph.size());
  std::vector<bool> is_streamed(graph.size());
  std::vector<std::optional<Shape>> copies(graph.size());
  std::map<ValueId, Shape> hoisted;
  for (const GraphSignature::Output& output : graph.signature.outputs) is_needed[output.value] = true;
  for (const GraphSignature::Mutation& mutation : graph.signature.mutations) is_needed[mutation.value] = true;
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    if (invariant[value] ? !is_needed[value] : uses[value] == 0) continue;
    // Nothing says how large any other opaque object is.
    const bool has_size = node.dtype != DType::Opaque || is_filters[value];
    // A GEMV takes as long as reading its weight does, so that had better stay narrow.
    const bool is_expanded = is_streamed[value] && (is_decoded[value] || node.hinted_bytes() > sources[value]);
    if (has_size && !is_expanded && !exposed[value] && (copies[value] || !is_view(node)) &&
        is_worth_keeping(node, sources[value])) {
      hoisted[value] = copies[value].value_or(kept_strides(node));
      continue;
    }
    for (size_t k = 0; k < node.operands.size(); ++k) {
      is_needed[node.operands[k]] = true;
      if (is_streamed[value] || becomes_gemv(graph, node, targets)) is_streamed[node.operands[k]] = true;
      if (!copies[node.operands[k]]) copies[node.operands[k]] = strides_of_copy(graph, node, k);
    }
    if (node.is<op::Dot>()) is_filters[node.operands[1]] = true;
  }
  return hoisted;
}

/// The graph that computes `results`. Its inputs are added to `operands`.
Graph region_for(const Graph& graph, const std::map<ValueId, Shape>& results, std::vector<ValueId>& operands) {
  std::vector<bool> is_inside(graph.size());
  for (const auto& [value, strides] : results) is_inside[value] = true;
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    for (const ValueId operand : graph[value].operands) is_inside[operand] = is_inside[operand] || is_inside[value];
  }
  Graph region{.origins = graph.origins};
  std::vector<ValueId> renamed(graph.size());
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (!is_inside[value]) continue;
    renamed[value] = region.size();
    Node& node = region.nodes.emplace_back(graph[value]);
    for (ValueId& operand : node.operands) operand = renamed[operand];
    if (!node.is<op::Input>()) continue;
    node.op = op::Input{static_cast<int>(operands.size()), node.as<op::Input>()->strides};
    operands.push_back(value);
  }
  std::vector<GraphSignature::Output>& outputs = region.signature.outputs;
  for (const auto& [value, strides] : results)
    outputs.push_back({renamed[value], static_cast<int>(outputs.size()), {strides, 0}});
  return region;
}

}  // namespace

Graph& hoist_constants(Graph& graph, const Targets& targets) {
  if (!has_invariant_inputs(graph) || std::ranges::any_of(graph.nodes, &Node::is<op::Hoisted>)) return graph;
  const std::map<ValueId, Shape> results = choose_hoisted(graph, targets);
  if (results.empty()) return graph;
  Node hoisted{.op = op::Hoisted{}};
  hoisted.regions = {std::make_shared<const Graph>(region_for(graph, results, hoisted.operands))};

  // An input may come after the first result, so those that the region takes are all moved to the front.
  std::map<ValueId, ValueId> inputs;
  ValueId whole = -1;
  int position = 0;
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           if (value == 0) {
             for (ValueId& operand : hoisted.operands) operand = inputs[operand] = out.add(graph[operand]);
             whole = out.add(hoisted);
           }
           if (inputs.contains(value)) return inputs.at(value);
           if (!results.contains(value)) return {};
           return out.result(whole, node.dtype, node.device, node.sizes, {position++, results.at(value)});
         });
}

Graph& detach_hoisted(Graph& graph, std::optional<HoistedGraph>& hoisted) {
  const auto found = std::ranges::find_if(graph.nodes, &Node::is<op::Hoisted>);
  if (found == graph.nodes.end()) return graph;
  hoisted = {found->regions[0], {}, graph.signature.input_count};
  for (const ValueId operand : found->operands) hoisted->operands.push_back(graph[operand].as<op::Input>()->position);
  for (const Node& node : graph.nodes) {
    if (node.is<op::Input>())
      hoisted->first_result = std::max(hoisted->first_result, node.as<op::Input>()->position + 1);
  }
  std::map<int, ValueId> inputs;
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           if (node.is<op::Hoisted>()) return out.constant(int64_t{0}, DType::Int64, kHost, {});
           const auto* result = node.as<op::Result>();
           if (result == nullptr || !graph[graph[value].operands[0]].is<op::Hoisted>()) return {};
           const auto [input, is_new] = inputs.try_emplace(hoisted->first_result + result->position);
           if (is_new) input->second = out.input(input->first, node.dtype, node.device, node.sizes, result->strides);
           return input->second;
         });
}

}  // namespace fusile
