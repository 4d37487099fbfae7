#include "passes/channels_last.h"

#include <algorithm>
#include <array>

#include "bufferize/placer.h"

namespace fusile::aten {
namespace {

constexpr std::string_view kConvolution = "aten.convolution.default";
constexpr std::string_view kPackedConvolution = "mkldnn._convolution_pointwise.default";
constexpr int kNoDim = -1;
constexpr int kChannels = 1;

/// The same order of dimensions, but for one that is moved innermost.
Shape with_innermost(int dim, const Shape& sizes, const Shape& strides) {
  std::vector<int> order = stride_order(strides);
  std::erase(order, dim);
  order.push_back(dim);
  return dense_strides(sizes, order);
}

Shape channels_last(const Shape& sizes) { return dense_strides(sizes, std::array{0, 2, 3, 1}); }

/// cuDNN's tensor cores want that layout for 16-bit floats, and oneDNN's kernels for float32. Most CPUs leave 16-bit
/// floats to PyTorch's own loops, some of which round each partial sum, in an order that follows the layout.
bool gains(const Node& image) {
  if (image.sizes.size() != 4) return false;
  if (image.device.kind == Device::Kind::Cpu) return image.dtype == DType::Float32;
  return image.dtype == DType::Float16 || image.dtype == DType::BFloat16;
}

bool is_convolution(const Node& node) {
  const auto* call = node.as<op::Call>();
  return call != nullptr && (call->name == kConvolution || call->name == kPackedConvolution);
}

/// The library then answers in channels-last, whatever the image's layout.
bool has_channels_last_filters(const Graph& graph, const Node& convolution) {
  const Shape& sizes = graph[convolution.operands[1]].sizes;
  const Shape& strides = convolution.as<op::Call>()->operand_strides[1];
  return convolution.as<op::Call>()->name == kPackedConvolution ||
         (sizes.size() == 4 && strides == channels_last(sizes) && strides != contiguous_strides(sizes));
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

class Converter {
 public:
  Converter(Graph& graph, bool converts_all)
      : graph_(graph), converts_all_(converts_all), channel_dims_(graph.size(), kNoDim) {}

  void run() {
    for (ValueId value = 0; value < graph_.size(); ++value) {
      Node& node = graph_.nodes[value];
      if (auto* result = std::get_if<op::Result>(&node.op)) {
        if (convert_call(node, *result)) channel_dims_[value] = kChannels;
      } else if (!node.is<op::Call>() && !node.is<op::Reinterpret>()) {
        channel_dims_[value] = channel_dim_of(node);
        if (channel_dims_[value] == kNoDim || node.is<op::View>()) continue;
        node.eager_strides = with_innermost(channel_dims_[value], node.sizes,
                                            node.eager_strides.value_or(contiguous_strides(node.sizes)));
      }
    }
  }

 private:
  bool convert_call(const Node& node, op::Result& result) {
    Node& call = graph_.nodes[node.operands[0]];
    if (!is_convolution(call) || !((converts_all_ && gains(node)) || has_channels_last_filters(graph_, call)))
      return false;
    std::get<op::Call>(call.op).operand_strides[0] = channels_last(graph_[call.operands[0]].sizes);
    result.strides = channels_last(node.sizes);
    return true;
  }

  /// That of the first operand which has one.
  int channel_dim_of(const Node& node) const {
    if (node.is<op::Reduce>() && node.origin >= 0 && graph_.origins[node.origin].name == kConvolution)
      return converts_all_ && node.sizes.size() == 5 ? kChannels : kNoDim;
    for (const ValueId operand : node.operands) {
      const int dim = channel_dims_[operand];
      if (dim == kNoDim) continue;
      if (node.is<op::View>()) return dim_in_view(node, dim);
      if (node.is<op::Gather>() || node.is<op::Updates>()) return kNoDim;
      const auto* reduce = node.as<op::Reduce>();
      return reduce != nullptr && std::ranges::count(reduce->dims, dim) > 0 ? kNoDim : dim;
    }
    return kNoDim;
  }

  Graph& graph_;
  bool converts_all_;
  /// By value: the dimension that runs along the channels of the convolution that it comes from.
  std::vector<int> channel_dims_;
};

/// An image that kernels make and use is converted for nothing. One that the caller sees in eager's layout, as a
/// backward pass does, needs a second copy, and so does a filter.
bool pays(const Graph& graph) {
  std::vector<bool> is_seen(graph.size());
  for (const GraphSignature::Output& output : graph.signature.outputs) is_seen[base_of(graph, output.value)] = true;
  int64_t saved = 0;
  for (const Node& node : graph.nodes) {
    if (!node.is<op::Result>() || !is_convolution(graph[node.operands[0]]) || !gains(node)) continue;
    const Node& call = graph[node.operands[0]];
    const ValueId image = base_of(graph, call.operands[0]);
    const int64_t elements = element_count(graph[call.operands[0]].sizes).hint();
    if (is_seen[image]) {
      saved -= elements + element_count(node.sizes).hint();
    } else if (!graph[image].is<op::Input>()) {
      saved += elements + element_count(node.sizes).hint();
    }
    const Shape& filters = graph[call.operands[1]].sizes;
    if (!has_channels_last_filters(graph, call) && filters[1] != 1 && filters[2] * filters[3] != 1)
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
    if (const auto* result = node.as<op::Result>())
      return result->strides[kChannels] == 1 || (is_convolution(graph[node.operands[0]]) && gains(node));
    const auto source = std::ranges::find_if(node.operands, [&](ValueId id) { return !graph[id].is<op::View>(); });
    if (!(node.is<op::Apply>() || node.is<op::Cat>()) || source == node.operands.end()) break;
    value = *source;
  }
  const std::optional<Shape>& strides = graph[value].eager_strides;
  return strides && strides->at(kChannels) == 1;
}

void prefer_channels_last(Graph& graph) {
  if (std::ranges::any_of(graph.nodes, is_convolution)) Converter(graph, pays(graph)).run();
}

}  // namespace fusile::aten
