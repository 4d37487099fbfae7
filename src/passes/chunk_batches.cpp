// `einsum` traces a linear layer as a batch of one product, and `linear` may repeat a frozen weight for each sequence:
//
//     bmm(x [4, 1023, 64], expand(w) [4, 64, 32000])    becomes    mm(x [4092, 64], w) as [4, 1023, 32000]

#include "passes/chunk_batches.h"

#include <algorithm>

#include "graph/dot.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

namespace fusile {
namespace {

bool is_same_for_batch(const Node& factor) {
  const auto* view = factor.as<op::View>();
  return factor.sizes[0] == 1 || (view != nullptr && !mentions(view->map, index_variables(Role::Dim, factor.sizes)[0]));
}

/// Whether all rows of a batched matrix product have the same second factor and the same addend.
bool shares_weights(const Graph& graph, const Node& node) {
  if (!node.is<op::Dot>() || is_convolution(node) || node.sizes.size() != 3) return false;
  if (!is_same_for_batch(graph[node.operands[1]])) return false;
  if (node.operands.size() == 2) return true;
  const Shape& addend = graph[node.operands[2]].sizes;
  return addend.empty() || element_count(addend) == addend.back();
}

ValueId as_one_product(Rewriter& out, Node dot) {
  const Shape sizes = dot.sizes;
  const Shape weight = out[dot.operands[1]].sizes;
  const Shape matrix{weight[1], weight[2]};
  const Shape rows{sizes[0] * sizes[1], weight[1]};
  const Shape index = index_variables(Role::Dim, matrix);
  dot.sizes = {rows[0], sizes[2]};
  dot.eager_strides = contiguous_strides(dot.sizes);
  dot.operands[0] = out.reshape(dot.operands[0], rows);
  dot.operands[1] = out.view(dot.operands[1], matrix, {0, index[0], index[1]});
  if (dot.operands.size() > 2)
    dot.operands[2] = out.reshape(dot.operands[2], {element_count(out[dot.operands[2]].sizes)});
  if (auto& fallback = std::get<op::Dot>(dot.op).fallback) {
    std::vector<Shape>& strides = fallback->operand_strides;
    strides[0] = sizes[0] == 1 ? Shape{strides[0][1], strides[0][2]} : contiguous_strides(rows);
    strides[1] = {strides[1][1], strides[1][2]};
    if (strides.size() > 2) strides[2] = {1};
    fallback->strides = *dot.eager_strides;
  }
  return out.reshape(out.add(std::move(dot)), sizes);
}

}  // namespace

std::optional<Graph> with_batches_as_rows(const Graph& graph) {
  std::vector<bool> is_wide(graph.size());
  std::vector<bool> is_chosen(graph.size());
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    const bool reads_wide = std::ranges::any_of(node.operands, [&](ValueId operand) { return is_wide[operand]; });
    const bool is_foldable = shares_weights(graph, node);
    if (is_foldable || (node.is<op::Dot>() && node.sizes.size() == 2)) {
      const ProductShape shape = shape_of(graph, node);
      is_wide[value] = is_worth_chunking(shape.batch * shape.rows, shape.depth, shape.columns, byte_size(node.dtype));
    } else {
      is_wide[value] = reads_wide && (node.is<op::Apply>() || node.is<op::View>() || node.is<op::Cat>());
    }
    is_chosen[value] = is_foldable && (is_wide[value] || reads_wide);
  }
  if (std::ranges::count(is_chosen, true) == 0) return {};
  return Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) {
    return is_chosen[value] ? std::optional(as_one_product(out, node)) : std::nullopt;
  });
}

}  // namespace fusile
