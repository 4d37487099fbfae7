#include "graph/gemv.h"

#include <algorithm>

#include "graph/prologues.h"

namespace fusile {
namespace {

/// A shorter dimension would not fill a vector.
constexpr int64_t kMinLength = 16;
/// Workers share out the features. A depth beyond this needs features in proportion, to keep them all busy.
constexpr int64_t kShortDepth = 4096;
constexpr int64_t kMaxDepthPerFeature = 16;

}  // namespace

std::optional<int> activations_of(const Graph& graph, const Node& dot) {
  if (!dot.is<op::Dot>() || dot.as<op::Dot>()->window || dot.dtype == DType::Float64) return {};
  if (is_factory(graph[dot.operands[0]]) || is_factory(graph[dot.operands[1]])) return {};
  const int64_t depth = graph[dot.operands[0]].sizes.back().hint();
  for (const int side : {0, 1}) {
    const Expr& rows = dot.sizes.end()[side - 2];
    const int64_t features = dot.sizes.end()[-1 - side].hint();
    if (!known_at_most(rows, kMaxGemvRows) || rows.hint() < 1 || features < std::max(rows.hint(), kMinLength)) continue;
    const int64_t all_features = element_count(dot.sizes).hint() / rows.hint();
    const bool has_depth = depth >= kMinLength && depth <= std::max(kShortDepth, kMaxDepthPerFeature * all_features);
    if (has_depth && is_read_from_memory(graph, dot.operands[1 - side])) return side;
  }
  return {};
}

}  // namespace fusile
