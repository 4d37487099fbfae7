#include "graph/prologues.h"

#include <algorithm>
#include <set>

#include "graph/gemv.h"

namespace fusile {
namespace {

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

std::vector<ValueId> in_gemvs(const Graph& graph, const std::vector<int>& uses) {
  std::vector<ValueId> last_sum(graph.size(), -1);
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

bool is_free_to_pack(const Graph& graph, const Node& node) {
  const auto is_data = [&](ValueId piece) { return !graph[piece].is<op::Constant>(); };
  const bool pads =
      node.is<op::Cat>() && node.operands.size() <= 3 && std::ranges::count_if(node.operands, is_data) == 1;
  const DType narrow = node.applies(ScalarOp::Cast) ? graph[node.operands[0]].dtype : DType::Opaque;
  const bool widens = node.dtype == DType::Int32 ? narrow == DType::Int8 || narrow == DType::UInt8
                                                 : node.dtype == DType::Float32 && is_half(narrow);
  return node.is<op::View>() || pads || widens;
}

/// Each block that is packed repeats the work, so there is a limit.
bool expands_cheaply(const Graph& graph, ValueId value) {
  constexpr int64_t kMaxWork = 24;
  const Source source = source_of(graph, value);
  return source.is_narrow && source.work <= kMaxWork;
}

std::vector<ValueId> in_blocked_sums(const Graph& graph, const std::vector<int>& uses) {
  std::vector<ValueId> last_sum(graph.size(), -1);
  std::vector<int> packed_uses(graph.size());
  // The elements of the quantised weight that a value is a step towards, if it is.
  std::vector<int64_t> weight_size(graph.size());
  std::vector<int> uses_by_few_queries(graph.size());
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    const bool makes_few_queries = uses_by_few_queries[value] == uses[value];
    if (uses[value] > 0 && packed_uses[value] == uses[value] && is_inline(node) && !node.applies(ScalarOp::Copy)) {
      const bool is_product = is_blocked_sum(graph[last_sum[value]]) && graph[last_sum[value]].operands[0] == value;
      const bool is_free = is_product || makes_few_queries || is_free_to_pack(graph, node);
      if (!is_free && weight_size[value] == 0 && expands_cheaply(graph, value)) weight_size[value] = count_of(node);
      const bool is_step = weight_size[value] > 0 && (count_of(node) <= kMaxCodesPerWord ||
                                                      count_of(node) * kMaxCodesPerWord >= weight_size[value]);
      if (!is_free && !is_step) last_sum[value] = -1;
    } else {
      last_sum[value] = -1;
    }
    const ValueId sum = uses[value] > 0 && packs_factors(node) ? value : last_sum[value];
    const size_t packed = node.is<op::Attention>() ? node.as<op::Attention>()->factors() : node.operands.size();
    for (size_t k = 0; sum >= 0 && k < packed; ++k) {
      const ValueId operand = node.operands[k];
      ++packed_uses[operand];
      if (sum == value ? k == 0 && has_few_queries(node) : makes_few_queries) ++uses_by_few_queries[operand];
      last_sum[operand] = std::max(last_sum[operand], sum);
      if (sum != value) weight_size[operand] = std::max(weight_size[operand], weight_size[value]);
    }
  }
  return last_sum;
}

}  // namespace

bool has_few_queries(const Node& node) {
  const auto* attention = node.as<op::Attention>();
  return attention != nullptr && attention->kind == op::Attention::Kind::Softmax &&
         known_at_most(node.sizes.end()[-2], kFewQueries);
}

bool is_read_from_memory(const Graph& graph, ValueId value) { return source_of(graph, value).is_large; }

bool is_expanded(const Graph& graph, ValueId value) { return source_of(graph, value).is_narrow; }

int64_t work_of_expanding(const Graph& graph, ValueId value) { return source_of(graph, value).work; }

std::vector<ValueId> find_streamed(const Graph& graph) {
  const auto is_dot = [](const Node& node) { return is_gemv(node) || packs_factors(node); };
  std::vector<ValueId> last_sum(graph.size(), -1);
  if (std::ranges::none_of(graph.nodes, is_dot)) return last_sum;
  const std::vector<int> uses = count_uses(graph);
  std::ranges::transform(in_gemvs(graph, uses), in_blocked_sums(graph, uses), last_sum.begin(), std::ranges::max);
  return last_sum;
}

}  // namespace fusile
