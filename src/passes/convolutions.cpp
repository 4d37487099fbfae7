// Rewrites of a convolution's filters and bias. What they compute from invariant values is hoisted afterwards.

#include <algorithm>
#include <utility>

#include "graph/dot.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

namespace fusile {
namespace {

using enum ScalarOp;

/// `dot` without its addend, followed by the addition of `bias`, which has an element for each channel.
ValueId with_bias_apart(GraphBuilder& out, Node dot, ValueId bias) {
  dot.operands.resize(2);
  if (auto& fallback = std::get<op::Dot>(dot.op).fallback) fallback->operand_strides.resize(2);
  const DType wide = math_dtype(dot.dtype);
  const ValueId spread = out.view(out.cast(bias, wide), dot.sizes, {index_variables(Role::Dim, dot.sizes)[kChannels]});
  return out.cast(out.apply(Add, {out.cast(out.add(dot), wide), spread}), dot.dtype);
}

/// A convolution whose filters and bias are invariant, and whose image is not.
bool has_invariant_weights(const Node& node, const std::vector<bool>& invariant) {
  return is_convolution(node) && !node.as<op::Dot>()->window->output_padding && !invariant[node.operands[0]] &&
         std::all_of(node.operands.begin() + 1, node.operands.end(), [&](ValueId id) { return invariant[id]; });
}

/// Whether the value is invariant, but for being broadcast, and varies along the channels alone.
bool is_by_channel(const Graph& graph, ValueId value, const std::vector<bool>& invariant) {
  const Node& node = graph[value];
  const Shape map = node.is<op::View>() ? node.as<op::View>()->map : index_variables(Role::Dim, node.sizes);
  const auto is_channel = [](const Expr& variable) {
    return variable.role() == Role::Dim && variable.id() == kChannels;
  };
  const auto follows_channel = [&](const Expr& entry) { return std::ranges::all_of(variables(entry), is_channel); };
  return node.is<op::Constant>() || (invariant[base_of(graph, value)] && std::ranges::all_of(map, follows_channel));
}

/// `fma(convolution, scale, shift)`, where nothing else reads the convolution.
struct BatchNorm {
  ValueId convolution;
  ValueId scale;
  ValueId shift;
};

/// The one that gives `value`. For 16-bit floats there is a cast on either side.
std::optional<BatchNorm> batch_norm_at(const Graph& graph, ValueId value, const std::vector<bool>& invariant,
                                       const std::vector<int>& uses) {
  const bool is_narrow = is_half(graph[value].dtype);
  const auto under_cast = [&](ValueId id) {
    if (!is_narrow) return id;
    return graph[id].applies(Cast) && uses[graph[id].operands[0]] == 1 ? graph[id].operands[0] : -1;
  };
  const ValueId fma = under_cast(value);
  if (fma < 0 || !graph[fma].applies(Fma) || uses[graph[fma].operands[0]] != 1) return {};
  const BatchNorm norm{under_cast(graph[fma].operands[0]), graph[fma].operands[1], graph[fma].operands[2]};
  const bool folds = norm.convolution >= 0 && graph[norm.convolution].dtype == graph[value].dtype &&
                     has_invariant_weights(graph[norm.convolution], invariant) &&
                     is_by_channel(graph, norm.scale, invariant) && is_by_channel(graph, norm.shift, invariant);
  return folds ? std::optional(norm) : std::nullopt;
}

ValueId fold(Rewriter& out, const BatchNorm& norm) {
  Node dot = out[out.renamed(norm.convolution)];
  out.credit_to(dot.origin);
  const Shape channels{dot.sizes[kChannels]};
  const auto by_channel = [&](ValueId value) {
    Shape map(dot.sizes.size());
    map[kChannels] = index_variables(Role::Dim, channels)[0];
    return out.cast(out.view(out.renamed(value), channels, map), DType::Float64);
  };
  const ValueId scale = by_channel(norm.scale);
  ValueId bias = by_channel(norm.shift);
  if (dot.operands.size() > 2) bias = out.apply(Fma, {out.cast(dot.operands[2], DType::Float64), scale, bias});
  bias = out.cast(bias, math_dtype(dot.dtype));
  out.prefer_strides(bias, {1});

  const Shape sizes = out[dot.operands[1]].sizes;
  const ValueId spread = out.view(scale, sizes, {index_variables(Role::Dim, sizes)[0]});
  dot.operands[1] = out.cast(out.apply(Mul, {out.cast(dot.operands[1], DType::Float64), spread}), dot.dtype);
  const auto& fallback = dot.as<op::Dot>()->fallback;
  out.prefer_strides(dot.operands[1], fallback ? fallback->operand_strides[1] : contiguous_strides(sizes));
  // A kernel adds the bias in passing, where a library would take another pass for it.
  return with_bias_apart(out, dot, bias);
}

}  // namespace

Graph& fold_batch_norms(Graph& graph) {
  if (!has_invariant_inputs(graph) || std::ranges::none_of(graph.nodes, is_convolution)) return graph;
  const std::vector<bool> invariant = find_invariant(graph);
  const std::vector<int> uses = count_uses(graph);
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& /*node*/) -> std::optional<ValueId> {
           const std::optional<BatchNorm> norm = batch_norm_at(graph, value, invariant, uses);
           return norm ? std::optional(fold(out, *norm)) : std::nullopt;
         });
}

Graph& pack_filters(Graph& graph) {
  if (!has_invariant_inputs(graph) || std::ranges::none_of(graph.nodes, is_convolution)) return graph;
  const std::vector<bool> invariant = find_invariant(graph);
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           if (!has_invariant_weights(graph[value], invariant) || !node.as<op::Dot>()->fallback) return {};
           const Shape sizes = out[node.operands[1]].sizes;
           // Filters of one tap are a matrix, whatever their layout.
           if (sizes.size() != 4 || sizes[2] * sizes[3] == 1) return {};
           op::Dot::Fallback& fallback = std::get<op::Dot>(node.op).fallback.value();
           std::optional<op::Call> packing = fallback.library->packing(graph, graph[value]);
           if (!packing) {
             node.operands[1] =
                 out.add({op::Apply{Copy}, node.dtype, node.device, sizes, {node.operands[1]}, channels_last(sizes)});
             fallback.operand_strides[1] = channels_last(sizes);
             return {};
           }
           packing->operand_strides = {std::exchange(fallback.operand_strides[1], {})};
           node.operands[1] = out.result(out.call(*packing, {node.operands[1]}), DType::Opaque, kHost, {}, {0, {}});
           return node.operands.size() > 2 ? std::optional(with_bias_apart(out, node, node.operands[2])) : std::nullopt;
         });
}

Graph& split_biases(Graph& graph) {
  const auto splits = [&](const Node& node) {
    return node.operands.size() > 2 && habits_of(graph, node).adds_bias_apart;
  };
  if (std::ranges::none_of(graph.nodes, splits)) return graph;
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           return splits(graph[value]) ? std::optional(with_bias_apart(out, node, node.operands[2])) : std::nullopt;
         });
}

}  // namespace fusile
