#include "graph/gemv.h"

#include <algorithm>

namespace fusile {
namespace {

/// A shorter dimension would not fill a vector.
constexpr int64_t kMinLength = 16;
/// Workers share out the features. A depth beyond this needs features in proportion, to keep them all busy.
constexpr int64_t kShortDepth = 4096;
constexpr int64_t kMaxDepthPerFeature = 16;

/// Whether the view only repeats its operand along the last dimension.
bool repeats_along_depth(const Graph& graph, const Node& view) {
  const Shape& sizes = graph[view.operands[0]].sizes;
  return sizes.size() == view.sizes.size() && !sizes.empty() &&
         std::equal(sizes.begin(), sizes.end() - 1, view.sizes.begin());
}

}  // namespace

std::optional<int> activations_of(const Graph& graph, const Node& dot) {
  const auto is_computed = [&](ValueId id) { return graph[id].is<op::Constant>() || graph[id].is<op::Iota>(); };
  if (!dot.is<op::Dot>() || dot.as<op::Dot>()->window || dot.dtype == DType::Float64) return {};
  if (is_computed(dot.operands[0]) || is_computed(dot.operands[1])) return {};
  const int64_t depth = graph[dot.operands[0]].sizes.back().hint();
  for (const int side : {0, 1}) {
    const Expr& rows = dot.sizes.end()[side - 2];
    const int64_t features = dot.sizes.end()[-1 - side].hint();
    if (!known_at_most(rows, kMaxGemvRows) || rows.hint() < 1 || features < std::max(rows.hint(), kMinLength)) continue;
    const int64_t all_features = element_count(dot.sizes).hint() / rows.hint();
    if (depth >= kMinLength && depth <= std::max(kShortDepth, kMaxDepthPerFeature * all_features)) return side;
  }
  return {};
}

std::vector<ValueId> find_streamed(const Graph& graph) {
  std::vector<ValueId> last_sum(graph.size(), -1);
  if (std::ranges::none_of(graph.nodes, is_gemv)) return last_sum;
  const std::vector<int> uses = count_uses(graph);
  std::vector<int> streamed_uses(graph.size());
  std::vector<bool> is_weight(graph.size());
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    const bool is_inline = node.is<op::Apply>() || node.is<op::View>() || node.is<op::Cat>() || node.is<op::Gather>();
    const bool is_inside = uses[value] > 0 && streamed_uses[value] == uses[value];
    const bool is_sum = uses[value] > 0 && (is_gemv(node) || (is_inside && !is_weight[value] && node.is<op::Reduce>()));
    const bool is_product = is_inside && is_gemv(graph[last_sum[value]]) && graph[last_sum[value]].operands[0] == value;
    if (!is_inside || !is_inline) last_sum[value] = -1;
    if (last_sum[value] < 0 && !is_sum) continue;
    if (node.is<op::View>() && !is_weight[value] && !repeats_along_depth(graph, node)) continue;
    for (size_t k = 0; k < node.operands.size(); ++k) {
      const ValueId operand = node.operands[k];
      ++streamed_uses[operand];
      last_sum[operand] = std::max(last_sum[operand], is_sum ? value : last_sum[value]);
      is_weight[operand] = is_weight[operand] || (is_product ? k == 1 : is_weight[value] && !is_sum);
    }
  }
  return last_sum;
}

}  // namespace fusile
