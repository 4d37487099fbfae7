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
#include <limits>
#include <map>

#include "graph/dot.h"
#include "passes/finish_product.h"

namespace fusile {
namespace {

using enum ScalarOp;
using Kind = op::Attention::Kind;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A value at an index, which is in the variables of the scores' dimensions.
struct Element {
  ValueId value;
  Shape index;
  bool operator==(const Element&) const = default;
};

Shape with_last_two(Shape shape, const Expr& rows, const Expr& columns) {
  shape.end()[-2] = rows;
  shape.back() = columns;
  return shape;
}

bool is_matrix_product(const Node& node) {
  return node.is<op::Dot>() && !is_convolution(node) && math_dtype(node.dtype) == DType::Float32;
}

Element operand_of(const Graph& graph, const Element& element, int position) {
  const Node& node = graph[element.value];
  return {node.operands[position], operand_index(graph, node, position, element.index)};
}

/// Copies what makes a score from some products into a region.
class RegionWriter {
 public:
  RegionWriter(const Graph& graph, AttentionMatch match, std::vector<ValueId> products)
      : graph_(graph),
        match_(std::move(match)),
        index_(index_variables(Role::Dim, match_.scores)),
        products_(std::move(products)) {}

  std::optional<AttentionMatch> run(const Element& score, const std::optional<AttentionMatch::Operand>& values) && {
    if (products_.empty() || !find_pairs(score) || pairs_.empty()) return {};
    std::ranges::stable_sort(pairs_, {}, [&](const Element& pair) { return std::ranges::find(products_, pair.value); });
    match_.how.pairs = static_cast<int>(pairs_.size());
    for (const Element& pair : pairs_) {
      region_.input(static_cast<int>(match_.products.size()), DType::Float32, kHost, {}, {});
      match_.products.push_back(pair.value);
    }
    match_.operands.resize(2 * pairs_.size());
    std::optional<ValueId> result = copy(score);
    if (!result) return {};
    if (!match_.of_updates.empty()) result = region_.cast(*result, DType::Float64);
    // The shallower pairs are padded.
    Expr depth = match_.operands[0].sizes.back();
    for (const AttentionMatch::Operand& factor : match_.operands) depth = max(depth, factor.sizes.back());
    for (AttentionMatch::Operand& factor : match_.operands) {
      if (!has_several(factor.sizes.back()) || depth.kind() == Expr::Kind::Max) return {};
      factor.sizes.back() = depth;
      for (Expr& entry : factor.map) entry = substitute(entry, Role::Dim, index_variables(Role::Dim, factor.sizes));
    }
    if (values) match_.operands.push_back(*values);
    match_.operands.insert(match_.operands.end(), further_.begin(), further_.end());
    region_.signature().outputs.push_back({*result, 0, {}});
    match_.region = std::move(region_).finish();
    return std::move(match_);
  }

 private:
  bool depends(ValueId value) {
    if (value < std::ranges::min(products_)) return false;
    if (std::ranges::count(products_, value) > 0) return true;
    if (const auto known = depends_.find(value); known != depends_.end()) return known->second;
    const auto does = [&](ValueId operand) { return depends(operand); };
    return depends_[value] = is_elementwise(graph_[value]) && std::ranges::any_of(graph_[value].operands, does);
  }

  /// Lists the elements of products that a score is made from. False if they are too many.
  bool find_pairs(const Element& element) {
    if (!depends(element.value) || std::ranges::count(seen_, element) > 0) return true;
    seen_.push_back(element);
    const Node& node = graph_[element.value];
    if (node.is<op::Dot>()) pairs_.push_back(element);
    for (int k = 0; is_elementwise(node) && k < node.operands.size(); ++k) {
      if (!find_pairs(operand_of(graph_, element, k))) return false;
    }
    return pairs_.size() <= op::Attention::kMaxPairs;
  }

  ValueId capture(const Element& element) {
    const Node& node = graph_[element.value];
    if (const auto* constant = node.as<op::Constant>()) return region_.constant(constant->value, node.dtype, kHost, {});
    further_.push_back({element.value, element.index, match_.scores});
    return region_.input(match_.how.pairs + static_cast<int>(further_.size()) - 1, node.dtype, kHost, {}, {});
  }

  std::optional<ValueId> copy(const Element& element) {
    const Node& node = graph_[element.value];
    if (!depends(element.value)) return capture(element);
    const auto place = std::ranges::find(seen_, element) - seen_.begin();
    if (const auto known = copies_.find(place); known != copies_.end()) return known->second;
    std::optional<ValueId> result;
    if (node.is<op::View>()) {
      result = copy(operand_of(graph_, element, 0));
    } else if (node.is<op::Apply>()) {
      Node scalar{node.op, node.dtype, kHost};
      for (int k = 0; k < node.operands.size(); ++k) {
        const std::optional<ValueId> used = copy(operand_of(graph_, element, k));
        if (!used) return {};
        scalar.operands.push_back(*used);
      }
      result = region_.add(std::move(scalar));
    } else if (const auto pair = static_cast<int>(std::ranges::find(pairs_, element) - pairs_.begin());
               take_factors(element, pair)) {
      result = finished(element, pair);
    }
    if (result) copies_[place] = *result;
    return result;
  }

  /// False unless one factor is the same for all keys, and the other for all queries.
  bool take_factors(const Element& product, int pair) {
    const Node& node = graph_[product.value];
    const auto index_of = [&](int side) {
      Shape index = product.index;
      index.end()[-1 - side] = 0;
      return index;
    };
    const Expr& query = index_.end()[-2];
    if (!mentions(product.index, index_.back())) return false;
    const int of_keys = mentions(index_of(0), index_.back()) ? 0 : 1;
    if (mentions(index_of(1 - of_keys), index_.back()) || mentions(index_of(of_keys), query)) return false;
    for (const int position : {0, 1}) {
      const Shape sizes = with_last_two(match_.scores, match_.scores.end()[position - 2], depth_of(graph_, node));
      const Shape own = index_variables(Role::Dim, sizes);
      const int side = position == 0 ? 1 - of_keys : of_keys;
      Shape map = index_of(side);
      for (Expr& entry : map) entry = substitute(entry, Role::Dim, with_last_two(own, own.end()[-2], own.end()[-2]));
      const int depth_dim = static_cast<int>(map.size()) - 1 - side;
      map[depth_dim] = own.back();
      match_.operands[2 * pair + position] = {node.operands[side], map, sizes, depth_dim};
    }
    return node.as<op::Dot>()->alpha != 0 && has_finite_scale(node);
  }

  /// The region's input with the product's scale and addend, rounded.
  ValueId finished(const Element& product, ValueId input) {
    const Node& node = graph_[product.value];
    return finish_product(region_, node, input, [&] {
      const Shape index(product.index.end() - std::ssize(graph_[node.operands[2]].sizes), product.index.end());
      return region_.cast(capture({node.operands[2], index}), DType::Float32);
    });
  }

  const Graph& graph_;
  AttentionMatch match_;
  Shape index_;
  std::vector<ValueId> products_;
  GraphBuilder region_;
  std::vector<AttentionMatch::Operand> further_;
  std::map<ValueId, bool> depends_;
  std::vector<Element> seen_;  ///< those that depend on the products
  std::vector<Element> pairs_;
  std::map<ptrdiff_t, ValueId> copies_;  ///< what stands for each of `seen_` in the region
};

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
      if (auto match = RegionWriter(graph_, match_, all).run(score, values_)) return match;
    }
    std::vector<ValueId> products = whole;
    products.resize(std::min<size_t>(products.size(), op::Attention::kMaxPairs));
    for (; !products.empty(); products.pop_back()) {
      if (auto match = RegionWriter(graph_, match_, products).run(score, values_)) return match;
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
