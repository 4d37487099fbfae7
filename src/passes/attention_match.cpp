// Attention is found from what sums along its keys, backwards, with each value seen at an index in the terms of that.
// For heads that `matmul` has folded into one batch, with b < 6, query i and key j:
//
//     p @ v               p at [b, i, j]
//     p = e * (1 / s)     e at [b / 3, b % 3, i, j], and s at [b / 3, b % 3, i, 0]
//     s = sum(e)          over the dimension that j stands in, so this is a softmax along the keys
//     e = exp(x - max(x))
//     x = q @ k * 0.125   the product at [b, i, j]: q does not move with j, nor k with i
//
// So views, casts and repeated heads need no cases of their own. What lies between the first product and x becomes the
// region, and whatever else that reads becomes a further operand. If p is no softmax, as after dropout or in the
// backward, all of it becomes the region. Then the largest score and the total are further operands.

#include "passes/attention_match.h"

#include <algorithm>
#include <map>

#include "graph/dot.h"
#include "passes/score_region.h"

namespace fusile {
namespace {

using enum ScalarOp;
using Kind = op::Attention::Kind;

bool is_matrix_product(const Node& node) {
  return node.is<op::Dot>() && !is_convolution(node) && math_dtype(node.dtype) == DType::Float32;
}

class Matcher {
 public:
  Matcher(const Graph& graph, ValueId root, std::span<const ScoreKind> kinds, const std::set<ValueId>& stored)
      : graph_(graph), root_(graph[root]), kinds_(kinds), stored_(stored) {}

  /// `side` is the operand that may be the weights.
  std::optional<AttentionMatch> match_dot(int side) {
    const auto oriented = [&](const Shape& index) {
      return side == 0 ? index : with_last_two(index, index.back(), index.end()[-2]);
    };
    if (kinds_[root_.operands[side]] != ScoreKind::Weight) return {};
    match_ = {.scores = with_last_two(root_.sizes, root_.sizes.end()[side - 2], depth_of(graph_, root_)),
              .features = root_.sizes.end()[-1 - side],
              .dtype = root_.dtype,
              .is_transposed = side == 1};
    const Element weight{root_.operands[side], oriented(index_variables(Role::Dim, match_.scores))};
    const Shape sizes = with_last_two(match_.scores, match_.scores.back(), match_.features);
    values_ = {root_.operands[1 - side], oriented(index_variables(Role::Dim, sizes)), sizes};
    const std::optional<Element> score = score_under(weight);
    return score ? with_region(Kind::Softmax, *score) : with_region(Kind::Plain, weight);
  }

  /// All other dimensions count as the batch, since a kernel finds its queries for itself.
  std::optional<AttentionMatch> match_reduce() {
    const op::Reduce& how = *root_.as<op::Reduce>();
    const int dim = how.dims.back();
    Element each{root_.operands[0], {}};
    match_.scores = graph_[each.value].sizes;
    match_.scores.insert(match_.scores.end(), {1, match_.scores[dim]});
    match_.scores[dim] = 1;
    each.index = index_variables(Role::Dim, match_.scores);
    each.index[dim] = key();
    each.index.resize(root_.sizes.size());

    if (how.combine == Max && how.dims.size() == 1) return with_region(Kind::Largest, each);
    if (how.combine == And && how.dims.size() == 1) {
      const Element test = source(each);
      const bool is_all_masked = applies(test, Eq) && equals(source_of(test, 1), -kInfinity);
      return is_all_masked ? with_region(Kind::Largest, operand_of(graph_, test, 0)) : std::nullopt;
    }
    if (how.combine != Add || kinds_[each.value] != ScoreKind::Weight) return {};
    const std::optional<Element> score = how.dims.size() == 1 ? score_in_power(source(each)) : std::nullopt;
    return score ? with_region(Kind::Total, *score) : with_region(Kind::Plain, each);
  }

  /// The root adds to a table what may first have been summed, as over the batch. The scores have the dimensions of
  /// that sum, and then those of the Updates, of which `dim` may be the keys, or else rows of keys end to end.
  std::optional<AttentionMatch> match_scatter(int dim, bool is_flattened) {
    const Node& updates = graph_[root_.operands[1]];
    const Element added{updates.operands[0], index_variables(Role::Dim, updates.sizes)};
    // That sum's rounding is lost with it.
    Element each = graph_[source(added).value].is<op::Reduce>() ? source(added) : added;
    const auto* sum = graph_[each.value].as<op::Reduce>();
    // A sum along the keys or the queries leaves little to store.
    if (sum != nullptr && (sum->combine != Add || match_attention(graph_, each.value, kinds_, stored_))) return {};
    const std::vector<int> summed = sum != nullptr ? sum->dims : std::vector<int>();
    if (sum != nullptr) each.value = graph_[each.value].operands[0];
    if (kinds_[each.value] != ScoreKind::Weight || graph_[each.value].sizes.empty()) return {};
    const Expr keys = is_flattened ? graph_[each.value].sizes.back() : updates.sizes[dim];
    const std::optional<Expr> rows = is_flattened ? exact_div(updates.sizes[dim], keys) : 1;
    if (!rows) return {};

    for (const int other : summed) match_.scores.push_back(graph_[each.value].sizes[other]);
    match_.scores.insert(match_.scores.end(), updates.sizes.begin(), updates.sizes.end());
    match_.scores.insert(match_.scores.end(), {1, keys});
    match_.scores[summed.size() + dim] = *rows;
    const Shape index = index_variables(Role::Dim, match_.scores);
    match_.of_updates.assign(index.begin() + std::ssize(summed), index.end() - 2);
    match_.of_updates[dim] = match_.of_updates[dim] * keys + key();
    for (Expr& entry : each.index) entry = substitute(entry, Role::Dim, match_.of_updates);
    for (size_t k = 0; k < summed.size(); ++k) each.index[summed[k]] = index[k];
    return with_region(Kind::Scores, each);
  }

  /// The root has an element for each score, and is to be stored.
  std::optional<AttentionMatch> match_scores(ValueId root) {
    if (root_.sizes.size() < 2) return {};
    match_.scores = root_.sizes;
    return with_region(Kind::Scores, {root, index_variables(Role::Dim, root_.sizes)});
  }

 private:
  Expr key() const { return index_variables(Role::Dim, match_.scores).back(); }

  /// Under its views, copies and casts between floats. A rounding that the root would not make stays.
  Element source(Element element) const {
    for (;; element = operand_of(graph_, element, 0)) {
      const Node& node = graph_[element.value];
      const bool is_wide_enough =
          is_half(node.dtype) ? node.dtype == root_.dtype || root_.is<op::Scatter>() : is_float(node.dtype);
      const bool converts = node.applies(Cast) && is_wide_enough && is_float(graph_[node.operands[0]].dtype);
      if (!node.is<op::View>() && !node.applies(Copy) && !converts) return element;
    }
  }
  Element source_of(const Element& of, int position) const { return source(operand_of(graph_, of, position)); }
  bool applies(const Element& element, ScalarOp op) const { return graph_[element.value].applies(op); }
  bool equals(const Element& element, double number) const {
    const auto* constant = graph_[element.value].as<op::Constant>();
    return constant != nullptr && constant->value == Scalar(number);
  }

  /// Whether `total` combines `each` over all the keys.
  bool totals(Element total, ScalarOp combine, const Element& each) const {
    const Node& node = graph_[total.value];
    const auto* reduce = node.as<op::Reduce>();
    if (reduce == nullptr || reduce->combine != combine || reduce->dims.size() != 1 || mentions(total.index, key()))
      return false;
    total.index[reduce->dims[0]] = key();
    return graph_[node.operands[0]].sizes[reduce->dims[0]] == match_.scores.back() &&
           source({node.operands[0], total.index}) == source(each);
  }

  /// Steps from `max(score) == -infinity ? 0 : y` to y, and says whether it did. With `takes_both`, the test is that of
  /// a log-sum-exp, for either infinity.
  bool skip_guard(Element& element, const Element& score, bool takes_both = false) const {
    if (!applies(element, Select) || !equals(source_of(element, 1), 0)) return false;
    const Element test = source_of(element, 0);
    if (!applies(test, Eq) || !equals(source_of(test, 1), takes_both ? kInfinity : -kInfinity)) return false;
    const Element tested = source_of(test, 0);
    if (applies(tested, Abs) != takes_both || !totals(takes_both ? source_of(tested, 0) : tested, Max, score))
      return false;
    element = source_of(element, 2);
    return true;
  }

  /// The x in `exp(x - max(x))`.
  std::optional<Element> score_in_power(const Element& power) {
    if (!is_exp(graph_[power.value]) || !applies(source_of(power, 0), Sub)) return {};
    const Element score = operand_of(graph_, source_of(power, 0), 0);
    Element largest = source_of(source_of(power, 0), 1);
    match_.sums_infinities = !values_ && skip_guard(largest, score, true);
    match_.how.zeroes_masked_rows = match_.sums_infinities || skip_guard(largest, score);
    return totals(largest, Max, score) ? std::optional(score) : std::nullopt;
  }

  /// What `weight` is the softmax of.
  std::optional<Element> score_under(Element weight) {
    weight = source(weight);
    if (!applies(weight, Mul) && !applies(weight, Div)) return {};
    const Element power = source_of(weight, 0);
    const std::optional<Element> score = score_in_power(power);
    Element sum = source_of(weight, 1);
    if (!score || (match_.how.zeroes_masked_rows && !(applies(weight, Mul) && skip_guard(sum, *score)))) return {};
    if (applies(weight, Mul)) {
      if (!applies(sum, Div) || !equals(source_of(sum, 0), 1)) return {};
      sum = source_of(sum, 1);
    }
    return totals(sum, Add, power) ? score : std::nullopt;
  }

  /// The last products with an element for each score that `top` is computed from, element by element. Those under an
  /// exponential come first. With `takes_parts`, they may have further elements.
  std::vector<ValueId> products_under(ValueId top, bool is_score, bool takes_parts) const {
    const Expr count = element_count(match_.scores);
    const auto suits = [&](const Expr& own) { return own == count || (takes_parts && known_at_most(count, own)); };
    std::vector<ValueId> scoring;
    std::vector<ValueId> others;
    std::map<ValueId, bool> waiting{{top, is_score}};
    for (int steps = 0; !waiting.empty() && steps < kMaxScoreSteps; ++steps) {
      const auto [value, is_under] = *waiting.rbegin();
      waiting.erase(value);
      const Node& node = graph_[value];
      if (node.is<op::Dot>() && !stored_.contains(value) && suits(element_count(node.sizes)))
        (is_under ? scoring : others).push_back(value);
      for (size_t k = 0; is_elementwise(node) && k < node.operands.size(); ++k) {
        if (kinds_[node.operands[k]] != ScoreKind::None) waiting[node.operands[k]] |= is_under || is_exp(node);
      }
    }
    if (!scoring.empty()) scoring.insert(scoring.end(), others.begin(), others.end());
    return scoring;
  }

  std::optional<AttentionMatch> with_region(Kind kind, const Element& score) {
    const bool is_plain = kind == Kind::Plain || kind == Kind::Scores;
    match_.how.kind = kind;
    match_.how.zeroes_masked_rows &= !is_plain;
    match_.sums_infinities &= !is_plain;
    const DType dtype = kind == Kind::Scores ? graph_[score.value].dtype : is_plain ? root_.dtype : DType::Float32;
    if (!has_several(match_.scores.back()) || graph_[score.value].dtype != dtype || math_dtype(dtype) != DType::Float32)
      return {};
    const std::vector<ValueId> whole = products_under(score.value, !is_plain, false);
    const std::vector<ValueId> all = products_under(score.value, !is_plain, true);
    if (all != whole && all.size() <= op::Attention::kMaxPairs) {
      if (auto match = with_score_region(graph_, match_, all, score, values_)) return match;
    }
    std::vector<ValueId> products = whole;
    products.resize(std::min<size_t>(products.size(), op::Attention::kMaxPairs));
    for (; !products.empty(); products.pop_back()) {
      if (auto match = with_score_region(graph_, match_, products, score, values_)) return match;
    }
    return {};
  }

  const Graph& graph_;
  const Node& root_;
  std::span<const ScoreKind> kinds_;
  const std::set<ValueId>& stored_;
  AttentionMatch match_;
  std::optional<AttentionMatch::Operand> values_;
};

}  // namespace

std::vector<ScoreKind> find_scores(const Graph& graph, bool passes_cats) {
  std::vector<ScoreKind> kinds;
  for (const Node& node : graph.nodes) {
    ScoreKind kind = is_matrix_product(node) ? ScoreKind::Score : ScoreKind::None;
    const bool passes = is_elementwise(node) || (passes_cats && node.is<op::Cat>());
    for (size_t k = 0; passes && k < node.operands.size(); ++k) kind = std::max(kind, kinds[node.operands[k]]);
    if (kind == ScoreKind::Score && is_exp(node)) {
      ValueId power = node.operands[0];
      while (graph[power].is<op::View>() || graph[power].applies(Cast) || graph[power].applies(Copy))
        power = graph[power].operands[0];
      if (graph[power].applies(Sub) && kinds[graph[power].operands[1]] == ScoreKind::None) kind = ScoreKind::Weight;
    }
    kinds.push_back(kind);
  }
  return kinds;
}

std::vector<ValueId> find_powers(const Graph& graph, std::span<const ScoreKind> kinds) {
  std::vector<ValueId> powers(graph.size(), kNoPower);
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    for (size_t k = 0; (is_elementwise(node) || node.is<op::Reduce>()) && k < node.operands.size(); ++k)
      powers[value] = std::max(powers[value], powers[node.operands[k]]);
    if (is_exp(node) && kinds[value] == ScoreKind::Weight) powers[value] = value;
  }
  return powers;
}

bool adds_many(const Graph& graph, const Node& node, Matmul wish) {
  if (!node.is<op::Scatter>() || math_dtype(node.dtype) != DType::Float32) return false;
  const Node& updates = graph[node.operands[1]];
  // Scattering each score takes longer than summing them over the batch first.
  constexpr int64_t kMostStored = 1 << 24;
  return updates.as<op::Updates>()->combine == Add &&
         (wish == Matmul::Generated || !known_at_most(element_count(updates.sizes), kMostStored));
}

std::optional<AttentionMatch> match_attention(const Graph& graph, ValueId root, std::span<const ScoreKind> kinds,
                                              const std::set<ValueId>& stored) {
  const Node& node = graph[root];
  Matcher matcher(graph, root, kinds, stored);
  if (node.is<op::Reduce>()) return kinds[node.operands[0]] == ScoreKind::None ? std::nullopt : matcher.match_reduce();
  if (node.is<op::Scatter>()) {
    const Node& updates = graph[node.operands[1]];
    for (const bool is_flattened : {false, true}) {
      for (int dim = static_cast<int>(updates.sizes.size()) - 1; dim >= 0; --dim) {
        if (auto match = Matcher(graph, root, kinds, stored).match_scatter(dim, is_flattened)) return match;
      }
    }
    return {};
  }
  if (node.is<op::Apply>()) return matcher.match_scores(root);
  if (!is_matrix_product(node) || node.operands.size() > 2 || node.as<op::Dot>()->alpha != 1) return {};
  const std::optional<AttentionMatch> match = matcher.match_dot(0);
  return match ? match : matcher.match_dot(1);
}

}  // namespace fusile
