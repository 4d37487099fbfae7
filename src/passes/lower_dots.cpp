// A generated Dot is a sum over one more dimension than its result has. For a product of [m, k] and [k, n]:
//
//     a = view [d0, d2] of the left        [m, n, k]
//     b = view [d2, d1] of the right       [m, n, k]
//     sum over dimension 2 of a * b
//
// A convolution differs only in its maps. In a GEMV, a is the activations, and neither need lie in memory. The addend
// and whatever follows then fuse as they do after any reduction.

#include <algorithm>
#include <map>

#include "graph/dot.h"
#include "graph/gemv.h"
#include "graph/rewrite.h"
#include "passes/depthwise.h"
#include "passes/finish_product.h"
#include "passes/passes.h"
#include "passes/spread_prologue.h"
#include "support/error.h"

namespace fusile {
namespace {

using enum ScalarOp;

/// Work before a window of more taps than this is better done once, and stored.
constexpr int64_t kMaxTapsWithPrologue = 16;

/// An operand, and its index at each point of the result's dimensions and the depth.
struct Operand {
  ValueId value;
  Shape map;
};
using Operands = std::array<Operand, 2>;

Operands of_matrices(const Node& node, const Shape& index) {
  const size_t rank = node.sizes.size();
  Operands operands{{{node.operands[0], index}, {node.operands[1], index}}};
  operands[0].map[rank - 1] = operands[1].map[rank - 2] = index.back();
  for (Operand& operand : operands) operand.map.pop_back();
  return operands;
}

Operands of_convolution(GraphBuilder& out, const Node& node, const Shape& index, const TargetInfo& target) {
  const op::Dot::Window& window = node.as<op::Dot>()->window.value();
  const Shape filters = out[node.operands[1]].sizes;
  const Shape taps = unflatten_index(index.back(), {filters.begin() + 1, filters.end()});
  const Expr group = window.groups == 1 ? 0 : floor_div(index[1], floor_div(filters[0], window.groups));
  Operand image{node.operands[0], {index[0], group * filters[1] + taps[0]}};
  bool is_thinned = false;
  for (int dim = 2; dim < std::ssize(filters); ++dim) {
    const Expr& stride = window.strides[dim - 2];
    image.value = out.zero_padded(image.value, dim, window.padding[dim - 2]);
    const bool skips = filters[dim] == 1 && stride != 1 && target.has_panels();
    if (skips) image.value = out.slice(image.value, dim, 0, node.sizes[dim], stride);
    image.map.push_back(skips ? index[dim] : index[dim] * stride + taps[dim - 1] * window.dilation[dim - 2]);
    is_thinned |= skips;
  }
  // The pixels that count are brought together, so that vectors run on from one row of them into the next.
  if (is_thinned) image.value = out.apply(Copy, {image.value});
  Operand weights{node.operands[1], taps};
  weights.map.insert(weights.map.begin(), index[1]);
  return {weights, image};
}

/// The result's dimensions, and then the depth.
Shape domain_of(const Graph& graph, const Node& node) {
  Shape sizes = node.sizes;
  sizes.push_back(depth_of(graph, node));
  return sizes;
}

ValueId gemv_sums(Rewriter& out, const Graph& old, const Node& node, PrologueSpreader& spreader) {
  const int side = activations_of(old, node).value();
  const Shape sizes = domain_of(old, node);
  const Operands operands = of_matrices(node, index_variables(Role::Dim, sizes));
  const ValueId rows =
      spreader.spread(out, operands[side].value, node.sizes.end()[side - 2], sizes, operands[side].map);
  out.credit_to(node.origin);
  const ValueId weight = out.view(out.renamed(operands[1 - side].value), sizes, operands[1 - side].map);
  const ValueId wide_rows = out.cast(rows, math_dtype(node.dtype));
  return out.sum_of_products(wide_rows, out.cast(weight, math_dtype(node.dtype)), static_cast<int>(node.sizes.size()),
                             true);
}

/// A stencil's vectors run along its image, so its sums lie as that does.
bool sums_in_channels_last(const Graph& graph, ValueId value) {
  const Node& node = graph[value];
  return is_convolution(node) && has_channels_innermost(graph, is_depthwise(graph, node) ? node.operands[0] : value);
}

ValueId sums_of(GraphBuilder& out, const Node& node, bool has_channels_last, const TargetInfo& target) {
  require(!is_convolution(node) ||
              (!node.as<op::Dot>()->window->output_padding && out[node.operands[1]].dtype != DType::Opaque),
          "a convolution that is transposed, or has packed filters, needs PyTorch to run it");
  const int rank = static_cast<int>(node.sizes.size());
  const Shape sizes = domain_of(out.graph(), node);
  const Shape index = index_variables(Role::Dim, sizes);
  std::vector<ValueId> spread;
  for (const auto& [value, map] :
       is_convolution(node) ? of_convolution(out, node, index, target) : of_matrices(node, index))
    spread.push_back(out.cast(out.view(value, sizes, map), math_dtype(node.dtype)));
  // A blocked schedule reads its operands from memory.
  const bool has_schedule =
      is_windowed_sum(out.graph(), node, target)
          ? sizes.back().hint() > kMaxTapsWithPrologue
          : target.has_gemm_schedule(node.dtype) && !is_trivial_product(out.graph(), node, target);
  const bool is_blocked = has_schedule && !is_factory(out[spread[0]]) && !is_factory(out[spread[1]]);
  const ValueId sums = is_blocked
                           ? out.sum_of_products(spread[0], spread[1], rank, false, node.as<op::Dot>()->allows_tf32)
                           : out.reduce(Add, out.apply(Mul, spread), {rank});
  if (has_channels_last)
    out.prefer_strides(sums, strides_with_innermost(kChannels, out[sums].sizes, contiguous_strides(out[sums].sizes)));
  return sums;
}

ValueId finished(GraphBuilder& out, const Node& node, ValueId sums) {
  const Shape index = index_variables(Role::Dim, node.sizes);
  Shape map = index;
  map.emplace_back(0);
  return finish_product(out, node, out.view(sums, node.sizes, map), [&] {
    const ValueId given = out.cast(node.operands[2], math_dtype(node.dtype));
    return is_convolution(node) ? out.view(given, node.sizes, {index[1]}) : out.broadcast(given, node.sizes);
  });
}

/// The sizes of the corner of a value that its users read, as a causal convolution's drop its last results.
Shape sizes_in_use(const Graph& graph, ValueId value) {
  const Shape& sizes = graph[value].sizes;
  std::optional<Shape> used;
  for (const Node& user : std::span(graph.nodes).subspan(value + 1)) {
    if (std::ranges::count(user.operands, value) == 0) continue;
    if (!user.is<op::View>()) return sizes;
    Shape own = sizes;
    for (size_t dim = 2; dim < sizes.size(); ++dim) {
      const Expr& entry = user.as<op::View>()->map[dim];
      if (entry.kind() == Expr::Kind::Variable && entry.role() == Role::Dim) own[dim] = entry.extent();
    }
    if (used.value_or(own) != own) return sizes;
    used = own;
  }
  const auto is_it = [&](const auto& each) { return each.value == value; };
  const bool is_seen =
      std::ranges::any_of(graph.signature.outputs, is_it) || std::ranges::any_of(graph.signature.mutations, is_it);
  return is_seen ? sizes : used.value_or(sizes);
}

/// It computes only the results that are read, so that its readers can be its epilogue. If that leaves some out, they
/// go into `corners`, from where its views take them, and what stands for the whole is never used.
ValueId windowed_sum(Rewriter& out, const Graph& old, ValueId value, Node node, const TargetInfo& target,
                     std::map<ValueId, ValueId>& corners) {
  node.sizes = sizes_in_use(old, value);
  const bool has_channels_last = sums_in_channels_last(old, value);
  const ValueId result = finished(out, node, sums_of(out, node, has_channels_last, target));
  if (node.sizes == old[value].sizes) return result;
  const Shape strides = contiguous_strides(node.sizes);
  out.prefer_strides(result, has_channels_last ? strides_with_innermost(kChannels, node.sizes, strides) : strides);
  corners[value] = result;
  return out.add({op::Constant{0.0}, node.dtype, node.device, old[value].sizes});
}

ValueId call_library(GraphBuilder& out, const Node& node) {
  const auto& [library, operand_strides, strides, reason] = node.as<op::Dot>()->fallback.value();
  op::Call call = library->call(out.graph(), node);
  call.operand_strides = operand_strides;
  call.reason = reason;
  return out.result(out.call(std::move(call), node.operands), node.dtype, node.device, node.sizes, {0, strides});
}

}  // namespace

Graph& lower_dots(Graph& graph, const Targets& targets) {
  if (std::ranges::none_of(graph.nodes, &Node::is<op::Dot>)) return graph;
  std::vector<bool> is_gemv;
  for (const Node& node : graph.nodes) is_gemv.push_back(becomes_gemv(graph, node, targets));
  PrologueSpreader spreader(graph, is_gemv);
  std::map<ValueId, ValueId> corners;
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           if (node.is<op::View>() && corners.contains(graph[value].operands[0]))
             return out.view(corners.at(graph[value].operands[0]), node.sizes, node.as<op::View>()->map);
           if (!node.is<op::Dot>()) return {};
           if (node.as<op::Dot>()->fallback) return call_library(out, node);
           if (const TargetInfo target = targets(node.device)->info(); is_windowed_sum(graph, graph[value], target))
             return windowed_sum(out, graph, value, node, target, corners);
           return finished(out, node,
                           is_gemv[value]
                               ? gemv_sums(out, graph, graph[value], spreader)
                               : sums_of(out, node, sums_in_channels_last(graph, value), target_of(node, targets)));
         });
}

}  // namespace fusile
