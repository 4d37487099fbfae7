#include "passes/spread_prologue.h"

#include <algorithm>
#include <set>

#include "graph/gemv.h"
#include "support/text.h"

namespace fusile {
namespace {

/// Each task repeats the prologue, so it must be cheap beside the task's share of the weight.
constexpr int64_t kMaxRows = 8;
constexpr size_t kMaxSteps = 40;
constexpr int kMaxWorkPerElement = 32;

}  // namespace

PrologueSpreader::PrologueSpreader(const Graph& graph, const std::vector<bool>& is_gemv)
    : graph_(graph), is_prologue_(graph.size()) {
  const std::vector<int> uses = count_uses(graph);
  std::vector<int> uses_in_prologue(graph.size());
  // A value that feeds different activations, as a residual stream does, belongs to neither.
  std::vector<ValueId> owners(graph.size(), -1);
  const auto claim = [&](ValueId value, ValueId owner) {
    if (owners[value] < 0) owners[value] = owner;
    if (owners[value] == owner) ++uses_in_prologue[value];
  };
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    if (uses[value] == 0) continue;
    if (is_gemv[value]) {
      const ValueId activations = node.operands[activations_of(graph, node).value()];
      claim(activations, base_of(graph, activations));
    }
    const bool is_step = node.is<op::Apply>() || node.is<op::View>() || node.is<op::Reduce>();
    is_prologue_[value] = is_step && uses_in_prologue[value] == uses[value];
    for (size_t k = 0; is_prologue_[value] && k < node.operands.size(); ++k) claim(node.operands[k], owners[value]);
  }
}

/// Without a reduction, the work is better done once, by the kernel before. But there may be none.
bool PrologueSpreader::is_worth_spreading(ValueId activations) const {
  const int64_t elements = element_count(graph_[activations].sizes).hint();
  std::set<ValueId> seen{activations};
  bool reduces = false;
  bool has_producer = false;
  int work = 0;
  for (auto value = seen.rbegin(); value != seen.rend() && seen.size() <= kMaxSteps; ++value) {
    const Node& node = graph_[*value];
    if (!is_prologue_[*value]) {
      has_producer |= !node.is<op::Input>() && !node.is<op::Result>() && !node.is<op::Constant>();
      continue;
    }
    reduces |= node.is<op::Reduce>();
    if (node.is<op::Apply>() && element_count(node.sizes).hint() >= elements)
      work += info(node.as<op::Apply>()->op).work;
    seen.insert(node.operands.begin(), node.operands.end());
  }
  return (reduces || !has_producer) && seen.size() <= kMaxSteps && work <= kMaxWorkPerElement;
}

ValueId PrologueSpreader::spread(Rewriter& out, ValueId activations, const Expr& rows, const Shape& sizes,
                                 const Shape& map) {
  copies_.clear();
  if (rows.hint() <= kMaxRows && is_worth_spreading(activations)) return copy(out, activations, sizes, map);
  return out.view(out.renamed(activations), sizes, map);
}

ValueId PrologueSpreader::copy(Rewriter& out, ValueId value, const Shape& sizes, const Shape& map) {
  const std::string key = text(value, ':', join(map));
  if (copies_.contains(key)) return copies_.at(key);
  const Node& node = graph_[value];
  const auto as_it_is = [&] { return out.view(out.renamed(value), sizes, map); };
  if (!is_prologue_[value]) return as_it_is();
  if (node.is<op::View>()) return copy(out, node.operands[0], sizes, operand_index(graph_, node, 0, map));

  Node spread{node.op, node.dtype, node.device, sizes};
  Shape index = index_variables(Role::Dim, sizes);
  if (const auto* reduce = node.as<op::Reduce>()) {
    Shape reduced;
    for (const int dim : reduce->dims) reduced.push_back(graph_[node.operands[0]].sizes[dim]);
    const auto is_along_depth = [&](const Expr& entry) {
      return std::ranges::count(variables(entry), index.back()) > 0;
    };
    if (reduce->is_dot || element_count(reduced) != sizes.back() || std::ranges::any_of(map, is_along_depth))
      return as_it_is();
    Shape inner = map;
    const Shape position = unflatten_index(index.back(), reduced);
    for (size_t i = 0; i < position.size(); ++i) inner[reduce->dims[i]] = position[i];
    spread.op = op::Reduce{reduce->combine, {static_cast<int>(sizes.size()) - 1}};
    spread.operands = {copy(out, node.operands[0], sizes, inner)};
    spread.sizes.back() = 1;
    index.back() = 0;
  } else {
    for (const ValueId operand : node.operands) spread.operands.push_back(copy(out, operand, sizes, map));
  }
  out.credit_to(node.origin);
  return copies_[key] = out.view(out.add(std::move(spread)), sizes, index);
}

}  // namespace fusile
