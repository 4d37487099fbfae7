// A library converts an image to channels-last on the way in, and back on the way out. In
//
//     convolution, relu, pool, convolution
//
// the two convolutions are told to take and give channels-last, and the kernels between them follow, so that only the
// first image and the last result are converted.

#include <algorithm>

#include "graph/dot.h"
#include "passes/passes.h"

namespace fusile {
namespace {

constexpr int kNoDim = -1;

/// The library then answers in channels-last, whatever the image's layout.
bool has_channels_last_filters(const Graph& graph, const Node& convolution) {
  const Node& filters = graph[convolution.operands[1]];
  const Shape& strides = convolution.as<op::Dot>()->fallback.value().operand_strides[1];
  return filters.dtype == DType::Opaque || (filters.sizes.size() >= 4 && strides == channels_last(filters.sizes) &&
                                            strides != contiguous_strides(filters.sizes));
}

bool lie_both_ways(const Shape& filters) {
  return filters[1] == 1 || element_count(filters) == filters[0] * filters[1];
}

/// A generated one is fastest with its vectors along the channels, of which there are many and a round number.
bool works_in_channels_last(const Graph& graph, const Node& node) {
  if (!is_convolution(node)) return false;
  return node.as<op::Dot>()->fallback ? habits_of(graph, node).works_in_channels_last : node.sizes.size() >= 4;
}

/// The dimension of a view that runs along `dim` of its operand.
int dim_in_view(const Node& view, int dim) {
  const Expr& entry = view.as<op::View>()->map[dim];
  int innermost = kNoDim;
  for (const Expr& variable : variables(entry)) {
    if (variable.role() == Role::Dim) innermost = std::max(innermost, variable.id());
  }
  return innermost;
}

/// Whether the convolution gives channels-last from now on.
bool convert(const Graph& graph, Node& node, bool converts_all) {
  std::optional<op::Dot::Fallback>& fallback = std::get<op::Dot>(node.op).fallback;
  if (!fallback) return converts_all && works_in_channels_last(graph, node);
  if (!(converts_all && habits_of(graph, node).works_in_channels_last) && !has_channels_last_filters(graph, node))
    return false;
  fallback->operand_strides[0] = channels_last(graph[node.operands[0]].sizes);
  fallback->strides = channels_last(node.sizes);
  return true;
}

/// The dimension that runs along the channels of a converted convolution, in the first operand that has one.
int channel_dim_of(const Node& node, const std::vector<int>& channel_dims) {
  const bool has_own_layout = node.is<op::Dot>() || node.is<op::Attention>() || node.is<op::Call>() ||
                              node.is<op::Result>() || node.is<op::Reinterpret>();
  if (has_own_layout || node.is<op::Gather>() || node.is<op::Updates>()) return kNoDim;
  for (const ValueId operand : node.operands) {
    const int dim = channel_dims[operand];
    if (dim == kNoDim) continue;
    if (node.is<op::View>()) return dim_in_view(node, dim);
    const auto* reduce = node.as<op::Reduce>();
    return reduce != nullptr && std::ranges::count(reduce->dims, dim) > 0 ? kNoDim : dim;
  }
  return kNoDim;
}

/// An image that kernels make and use is converted for nothing. One that the caller sees in eager's layout, as a
/// backward pass does, needs a second copy, and so does a filter. The caller's own image takes one copy, whoever makes
/// it, but a kernel that reads the result spares a GPU's library its copy of that.
bool pays(const Graph& graph) {
  std::vector<bool> is_seen(graph.size());
  for (const GraphSignature::Output& output : graph.signature.outputs) is_seen[base_of(graph, output.value)] = true;
  const std::vector<int> uses = count_uses(graph);
  int64_t saved = 0;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (uses[value] == 0 || !works_in_channels_last(graph, node)) continue;
    const ValueId image = base_of(graph, node.operands[0]);
    const int64_t elements = element_count(graph[node.operands[0]].sizes).hint() + element_count(node.sizes).hint();
    const bool is_called = node.as<op::Dot>()->fallback.has_value();
    if (is_seen[image]) {
      saved -= elements;
    } else if (!graph[image].is<op::Input>()) {
      saved += elements;
    } else if (is_called && !is_seen[value] && node.device != kHost && node.as<op::Dot>()->window->groups == 1) {
      saved += element_count(node.sizes).hint();
    }
    const Shape& filters = graph[node.operands[1]].sizes;
    if (is_called && !has_channels_last_filters(graph, node) && !lie_both_ways(filters))
      saved -= element_count(filters).hint();
  }
  return saved > 0;
}

}  // namespace

bool is_likely_channels_last(const Graph& graph, ValueId value) {
  constexpr int kMaxDistance = 32;
  for (int distance = 0; distance < kMaxDistance; ++distance) {
    const Node& node = graph[value];
    if (const auto* input = node.as<op::Input>()) return input->strides[kChannels] == 1;
    if (const auto* result = node.as<op::Result>()) return result->strides[kChannels] == 1;
    if (habits_of(graph, node).works_in_channels_last) return true;
    const auto source = std::ranges::find_if(node.operands, [&](ValueId id) { return !graph[id].is<op::View>(); });
    if (!(node.is<op::Apply>() || node.is<op::Cat>()) || source == node.operands.end()) break;
    value = *source;
  }
  const std::optional<Shape>& strides = graph[value].eager_strides;
  return strides && strides->at(kChannels) == 1;
}

bool has_channels_innermost(const Graph& graph, ValueId value) {
  const Node& view = graph[value];
  const Node& node = graph[base_of(graph, value)];
  const auto* dot = node.as<op::Dot>();
  const Shape strides = node.is<op::Input>()              ? node.as<op::Input>()->strides
                        : node.is<op::Result>()           ? node.as<op::Result>()->strides
                        : dot != nullptr && dot->fallback ? dot->fallback->strides
                                                          : node.eager_strides.value_or(contiguous_strides(node.sizes));
  const Shape index = index_variables(Role::Dim, view.sizes);
  if (view.sizes[kChannels] == 1) return false;
  const std::optional<Linear> address =
      linear_in(fusile::dot(view.is<op::View>() ? view.as<op::View>()->map : index, strides), index[kChannels]);
  return address && address->coefficient == 1;
}

Graph& prefer_channels_last(Graph& graph) {
  if (std::ranges::none_of(graph.nodes, is_convolution)) return graph;
  const bool converts_all = pays(graph);
  std::vector<int> channel_dims;
  for (Node& node : graph.nodes) {
    const bool is_converted = is_convolution(node) && convert(graph, node, converts_all);
    const int dim = channel_dims.emplace_back(is_converted ? kChannels : channel_dim_of(node, channel_dims));
    if (dim == kNoDim || node.is<op::View>()) continue;
    node.eager_strides =
        strides_with_innermost(dim, node.sizes, node.eager_strides.value_or(contiguous_strides(node.sizes)));
  }
  return graph;
}

}  // namespace fusile
