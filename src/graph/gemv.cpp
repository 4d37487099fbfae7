#include "graph/gemv.h"

#include <algorithm>
#include <set>

namespace fusile {
namespace {

/// A shorter dimension would not fill a vector.
constexpr int64_t kMinLength = 16;
/// Workers share out the features. A depth beyond this needs features in proportion, to keep them all busy.
constexpr int64_t kShortDepth = 4096;
constexpr int64_t kMaxDepthPerFeature = 16;

constexpr int64_t kMaxCodesPerWord = 32;
constexpr int kMaxSteps = 200;
/// A sweep over the weight serves about so many rows.
constexpr int64_t kRowsPerSweep = 8;
/// Storing an element and loading it again takes about as long as so many additions.
constexpr int64_t kWorkOfStoring = 16;

bool is_inline(const Node& node) {
  return node.is<op::Apply>() || node.is<op::View>() || node.is<op::Cat>() || node.is<op::Gather>();
}

/// Whether the view only repeats its operand along the last dimension.
bool repeats_along_depth(const Graph& graph, const Node& view) {
  const Shape& sizes = graph[view.operands[0]].sizes;
  return sizes.size() == view.sizes.size() && !sizes.empty() &&
         std::equal(sizes.begin(), sizes.end() - 1, view.sizes.begin());
}

int64_t count_of(const Node& node) { return std::max<int64_t>(element_count(node.sizes).hint(), 1); }

/// Without the repeats that a broadcast makes.
int64_t distinct_count(const Node& node) {
  if (!node.is<op::View>()) return count_of(node);
  Shape extents(node.sizes.size(), 1);
  for (const Expr& entry : node.as<op::View>()->map) {
    for (const Expr& variable : variables(entry)) {
      if (variable.role() == Role::Dim) extents[variable.id()] = variable.extent();
    }
  }
  return element_count(extents).hint();
}

/// What a weight is made from.
struct Source {
  bool is_large = false;   ///< it is no outer product, but is read from memory
  bool is_narrow = false;  ///< all of that takes fewer bytes than the weight
  int64_t work = 0;        ///< for each element
};

Source source_of(const Graph& graph, ValueId weight) {
  const Node& top = graph[base_of(graph, weight)];
  Source source;
  int64_t bytes = 0;
  std::set<ValueId> waiting{base_of(graph, weight)};
  for (int steps = 0; !waiting.empty(); ++steps) {
    const Node& node = graph[waiting.extract(*waiting.rbegin()).value()];
    if (count_of(node) * kMaxCodesPerWord < count_of(top) || is_factory(node)) continue;
    if (steps < kMaxSteps && is_inline(node)) {
      source.work += node.is<op::Apply>() ? info(node.as<op::Apply>()->op).work : 1;
      for (const ValueId operand : node.operands) {
        if (distinct_count(graph[operand]) * kMaxCodesPerWord >= count_of(top)) waiting.insert(base_of(graph, operand));
      }
    } else {
      bytes += node.hinted_bytes();
    }
  }
  source.is_large = bytes > 0;
  source.is_narrow = source.is_large && bytes < top.hinted_bytes();
  return source;
}

/// How often GEMVs would compute each element of a weight.
struct Repeats {
  int64_t sweeps = 0;
  int64_t most_rows = 0;  ///< in one product, the batch's included
};

void note_repeats(const Graph& graph, const Node& products, std::vector<Repeats>& repeats) {
  const Node& wide = graph[products.operands[1]];
  const ValueId weight = base_of(graph, wide.applies(ScalarOp::Cast) ? wide.operands[0] : products.operands[1]);
  const int64_t rows = divide_up(count_of(products), count_of(graph[weight]));
  repeats[weight] = {repeats[weight].sweeps + divide_up(rows, kRowsPerSweep),
                     std::max(repeats[weight].most_rows, rows)};
}

bool is_worth_streaming(const Graph& graph, ValueId weight, Repeats repeats) {
  const Source source = source_of(graph, weight);
  if (source.is_narrow && repeats.most_rows <= kMaxGemvRows) return true;
  return (repeats.sweeps - 1) * source.work <= kWorkOfStoring;
}

}  // namespace

bool is_expanded(const Graph& graph, ValueId value) { return source_of(graph, value).is_narrow; }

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
    if (has_depth && source_of(graph, dot.operands[1 - side]).is_large) return side;
  }
  return {};
}

std::vector<ValueId> find_streamed(const Graph& graph) {
  std::vector<ValueId> last_sum(graph.size(), -1);
  if (std::ranges::none_of(graph.nodes, is_gemv)) return last_sum;
  const std::vector<int> uses = count_uses(graph);
  std::vector<int> streamed_uses(graph.size());
  std::vector<bool> is_weight(graph.size());
  std::vector<Repeats> repeats(graph.size());
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    const bool is_inside = uses[value] > 0 && streamed_uses[value] == uses[value];
    const bool is_sum = uses[value] > 0 && (is_gemv(node) || (is_inside && !is_weight[value] && node.is<op::Reduce>()));
    const bool is_product = is_inside && is_gemv(graph[last_sum[value]]) && graph[last_sum[value]].operands[0] == value;
    const bool is_costly = repeats[value].sweeps > 0 && !is_worth_streaming(graph, value, repeats[value]);
    if (!is_inside || !is_inline(node) || is_costly) last_sum[value] = -1;
    if (uses[value] > 0 && is_gemv(node)) note_repeats(graph, graph[node.operands[0]], repeats);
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
