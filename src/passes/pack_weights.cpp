// A blocked product reads one factor in panels. An invariant weight is put into those once. For [768, 3072] and panels
// of 64, the product's operand becomes
//
//     view [d1 / 64, d0, d1 % 64] of a copy of [48, 768, 64]
//
// and the copy is hoisted. A convolution's filters become [panel, taps..., channel in, 64]. For an
// instruction that takes pairs of bfloat16, it is [48, 384, 64, 2].

#include <algorithm>
#include <utility>

#include "graph/dot.h"
#include "graph/prologues.h"
#include "graph/rewrite.h"
#include "passes/depthwise.h"
#include "passes/passes.h"

namespace fusile {
namespace {

constexpr int64_t kFewChannels = 8;
/// Of an image that is copied for its padding alone.
constexpr int64_t kMaxGrowth = 3;

/// `weight` with its dimension `columns` cut into panels, and the others in `order` within each. Of the last of those,
/// `word` elements stay side by side.
ValueId in_panels(GraphBuilder& out, ValueId weight, int columns, const std::vector<int>& order, int64_t width,
                  int64_t word) {
  const Node node = out[weight];
  Shape padding = node.sizes;
  padding[columns] = ceil_div(node.sizes[columns], width) * width - node.sizes[columns];
  if (padding[columns] != 0) weight = out.cat({weight, out.constant(0.0, node.dtype, node.device, padding)}, columns);

  const Shape index = index_variables(Role::Dim, node.sizes);
  Shape sizes{ceil_div(node.sizes[columns], width)};
  Shape back{floor_div(index[columns], width)};
  for (const int dim : order) {
    sizes.push_back(node.sizes[dim]);
    back.push_back(index[dim]);
  }
  const int depth = order.back();
  sizes.back() = floor_div(node.sizes[depth], word);
  back.back() = floor_div(index[depth], word);
  sizes.insert(sizes.end(), {width, word});
  back.insert(back.end(), {mod(index[columns], width), mod(index[depth], word)});

  const Shape place = index_variables(Role::Dim, sizes);
  Shape there(node.sizes.size());
  there[columns] = place[0] * width + place.end()[-2];
  for (size_t i = 0; i < order.size(); ++i) there[order[i]] = place[i + 1];
  there[depth] = there[depth] * word + place.back();
  const ValueId copy = out.add({op::Apply{ScalarOp::Copy},
                                node.dtype,
                                node.device,
                                sizes,
                                {out.view(weight, sizes, there)},
                                contiguous_strides(sizes)});
  return out.view(copy, node.sizes, back);
}

/// The right operand in panels, if it fills them.
std::optional<ValueId> packed(GraphBuilder& out, const Node& dot, const TargetInfo& target) {
  const Shape sizes = out[dot.operands[1]].sizes;
  const int rank = static_cast<int>(sizes.size());
  const int columns = is_convolution(dot) ? 0 : rank - 1;
  const Expr groups = is_convolution(dot) ? dot.as<op::Dot>()->window->groups : 1;
  const std::optional<int64_t> count = floor_div(sizes[columns], groups).constant();
  if (count.value_or(0) < target.vector_elements / 2 || (!is_convolution(dot) && rank > 2)) return {};
  const TargetInfo::MatrixInstruction& instruction = *target.gemm_instruction(dot.dtype);
  const int64_t lanes = std::min(target.vector_elements, instruction.panel_columns);
  const int64_t width = even_part(divide_up(*count, lanes), instruction.panel_columns / lanes) * lanes;
  if (groups != 1 && *count % width != 0) return {};
  std::vector<int> order;
  for (int dim = 2; dim < rank; ++dim) order.push_back(dim);
  order.push_back(is_convolution(dot) ? kChannels : 0);
  const bool has_words = exact_div(sizes[order.back()], instruction.word_elements).has_value();
  return in_panels(out, dot.operands[1], columns, order, width, has_words ? instruction.word_elements : 1);
}

ValueId with_innermost(GraphBuilder& out, ValueId value, int innermost) {
  const Node node = out[value];
  const Shape strides = strides_with_innermost(innermost, node.sizes, contiguous_strides(node.sizes));
  return out.add({op::Apply{ScalarOp::Copy}, node.dtype, node.device, node.sizes, {value}, strides});
}

/// Whether a tap reads consecutive pixels from one row of the result into the next.
bool keeps_rows(const Graph& graph, const Node& convolution) {
  const Shape& strides = convolution.as<op::Dot>()->window->strides;
  const Shape& image = graph[convolution.operands[0]].sizes;
  return std::ranges::count(strides, 1) == std::ssize(strides) &&
         std::equal(image.begin() + 3, image.end(), convolution.sizes.begin() + 3);
}

/// Packing an image repeats work for each tap. Where that would be slow, one copy prepares it: with the channels
/// innermost if pixels would be gathered, and with its padding if it can then be read as it lies. Where the
/// channels are few, the filters follow, so that a row of taps with all its channels is one line of the depth.
void prepare_image(GraphBuilder& out, const Graph& graph, const Node& old, Node& node, const TargetInfo& target) {
  op::Dot::Window& window = std::get<op::Dot>(node.op).window.value();
  const Shape& filters = graph[old.operands[1]].sizes;
  const int64_t pixels = element_count({old.sizes.begin() + 2, old.sizes.end()}).hint();
  const bool is_innermost = has_channels_innermost(graph, old.operands[0]);
  const bool gathers = !is_innermost && (!keeps_rows(graph, old) || pixels < 2 * target.vector_elements);
  const bool is_padded = std::ranges::count(window.padding, 0) < std::ssize(window.padding);
  // A narrow image is packed anyway, unless the instruction takes it in words.
  const bool can_lie = old.dtype == DType::Float32 || target.gemm_instruction(old.dtype)->word_elements > 1;
  Shape padded = graph[old.operands[0]].sizes;
  for (size_t dim = 2; dim < padded.size(); ++dim) padded[dim] += 2 * window.padding[dim - 2];
  const bool stays_small =
      element_count(padded).hint() <= kMaxGrowth * element_count(graph[old.operands[0]].sizes).hint();
  const bool wants_padding = is_padded && is_innermost && can_lie && stays_small;
  if (filters[1].hint() < kFewChannels) {
    const bool has_lines = window.groups == 1 && window.dilation.back() == 1 && filters.back().hint() > 1;
    if (!has_lines || !(is_innermost || window.strides.back() != 1)) return;
    node.operands[1] = with_innermost(out, node.operands[1], kChannels);
  } else if (!gathers && !wants_padding) {
    return;
  }
  for (int dim = 2; dim < std::ssize(filters); ++dim)
    node.operands[0] = out.zero_padded(node.operands[0], dim, std::exchange(window.padding[dim - 2], 0));
  node.operands[0] = with_innermost(out, node.operands[0], kChannels);
}

/// A schedule without panels copies its factors as they lie, a vector of channels at a time. So the channels are padded
/// to whole vectors, and put innermost. Under filters of one tap that skips no pixel, a vector of pixels will do.
void prepare_for_copies(GraphBuilder& out, const Graph& graph, const Node& old, Node& node, const TargetInfo& target) {
  const Expr& channels = graph[old.operands[1]].sizes[kChannels];
  const int64_t lanes = target.wide_alignment / byte_size(old.dtype);
  const Expr padding = old.as<op::Dot>()->window->groups == 1 && channels.constant() ? mod(-channels, lanes) : 0;
  const bool has_one_tap = depth_of(graph, old) == channels;
  for (const int side : {0, 1}) {
    ValueId& factor = node.operands[side];
    if (padding != 0) {
      Shape sizes = out[factor].sizes;
      sizes[kChannels] = padding;
      factor = out.cat({factor, out.constant(0.0, old.dtype, old.device, sizes)}, kChannels);
    }
    const bool may_lie =
        has_channels_innermost(graph, old.operands[side]) || (has_one_tap && (side == 1 || keeps_rows(graph, old)));
    if (padding != 0 || !may_lie) factor = with_innermost(out, factor, kChannels);
  }
}

}  // namespace

Graph& pack_weights(Graph& graph, const Targets& targets) {
  const auto is_blocked = [&](const Node& node) {
    if (!node.is<op::Dot>() || node.as<op::Dot>()->fallback) return false;
    const TargetInfo target = targets(node.device)->info();
    return is_windowed_sum(graph, node, target) ||
           (target.has_gemm_schedule(node.dtype) && !becomes_gemv(graph, node, targets));
  };
  if (std::ranges::none_of(graph.nodes, is_blocked)) return graph;
  const std::vector<bool> invariant = find_invariant(graph);
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           const Node& old = graph[value];
           if (!is_blocked(old)) return {};
           if (is_depthwise(graph, old)) {
             // A stencil's vectors run along the channels of its filters too.
             if (has_channels_innermost(graph, old.operands[0]))
               node.operands[1] = with_innermost(out, node.operands[1], 0);
             return {};
           }
           const TargetInfo target = targets(node.device)->info();
           if (!target.has_panels()) {
             if (is_convolution(old)) prepare_for_copies(out, graph, old, node, target);
             return {};
           }
           if (is_convolution(old)) prepare_image(out, graph, old, node, target);
           const bool gives_columns = !is_convolution(old) || node.operands[0] != out.renamed(old.operands[0]) ||
                                      has_channels_innermost(graph, value);
           if (gives_columns && invariant[old.operands[1]] && !invariant[old.operands[0]] &&
               !is_expanded(graph, old.operands[1]))
             node.operands[1] = packed(out, node, target).value_or(node.operands[1]);
           return {};
         });
}

}  // namespace fusile
