// Makes the Attention node for a match, and what turns its result into the root's.

#include "passes/attention_match.h"

namespace fusile {
namespace {

using enum ScalarOp;
using Kind = op::Attention::Kind;

ValueId view_of(Rewriter& out, const AttentionMatch::Operand& operand) {
  ValueId value = out.renamed(operand.value);
  if (const int dim = operand.depth_dim; dim >= 0 && out[value].sizes[dim] != operand.sizes.back()) {
    Shape padding = out[value].sizes;
    padding[dim] = operand.sizes.back() - padding[dim];
    value = out.cat({value, out.constant(0.0, out[value].dtype, out[value].device, padding)}, dim);
  }
  return out.view(value, operand.sizes, operand.map);
}

/// Very many terms are added one by one, so that is done in float64, in a table of its own.
ValueId add_to_table(Rewriter& out, const Node& scatter, Node scores, const AttentionMatch& match) {
  const Node updates = out[scatter.operands[1]];
  std::vector<ValueId> indices;
  for (size_t k = 1; k < updates.operands.size(); ++k)
    indices.push_back(out.view(out[updates.operands[k]].operands[0], match.scores, match.of_updates));
  op::Gather where = updates.as<op::Updates>()->where;
  for (Expr& entry : where.map) entry = substitute(entry, Role::Dim, match.of_updates);
  scores.sizes = match.scores;
  scores.dtype = DType::Float64;
  const ValueId zeros = out.constant(0.0, DType::Float64, scatter.device, scatter.sizes);
  const ValueId sums = out.scatter(zeros, out.add(std::move(scores)), indices, std::move(where), Add);
  return out.cast(out.apply(Add, {out.cast(scatter.operands[0], DType::Float32), out.cast(sums, DType::Float32)}),
                  scatter.dtype);
}

}  // namespace

ValueId build_attention(Rewriter& out, const Node& root, const AttentionMatch& match) {
  const int values = 2 * match.how.pairs;
  Node node{match.how, DType::Float32, root.device, match.scores};
  node.sizes.back() = match.features;
  for (const AttentionMatch::Operand& operand : match.operands) node.operands.push_back(view_of(out, operand));
  node.regions = {std::make_shared<const Graph>(match.region)};
  if (root.is<op::Scatter>()) return add_to_table(out, root, std::move(node), match);
  if (root.is<op::Apply>()) {
    // The zeros stay where a block is skipped.
    node.sizes = root.sizes;
    node.dtype = root.dtype;
    const ValueId zeros = out.constant(0.0, root.dtype, root.device, root.sizes);
    return out.scatter(zeros, out.add(std::move(node)), {}, {index_variables(Role::Dim, root.sizes), {}, false});
  }
  if (root.is<op::Dot>()) {
    const ValueId result = out.cast(out.add(std::move(node)), root.dtype);
    const Shape index = index_variables(Role::Dim, root.sizes);
    return match.is_transposed ? out.view(result, root.sizes, with_last_two(index, index.back(), index.end()[-2]))
                               : result;
  }

  const auto constant = [&](double number, const Shape& sizes) {
    return out.constant(number, DType::Float32, root.device, sizes);
  };
  if (match.how.kind == Kind::Plain)
    node.operands.insert(node.operands.begin() + values,
                         constant(1, with_last_two(node.sizes, match.scores.back(), 1)));
  ValueId result = out.add(node);
  if (match.sums_infinities) {
    node.op = op::Attention{.kind = Kind::Largest, .pairs = match.how.pairs};
    const ValueId infinity = constant(kInfinity, node.sizes);
    result = out.apply(Select, {out.apply(Eq, {out.add(node), infinity}), infinity, result});
  }
  if (root.dtype == DType::Bool) result = out.apply(Eq, {result, constant(-kInfinity, node.sizes)});
  const op::Reduce& how = *root.as<op::Reduce>();
  result = out.reshape(result, {node.sizes.begin(), node.sizes.end() - 2});
  return how.dims.size() == 1 ? result : out.reduce(Add, result, how.dims);
}

}  // namespace fusile
