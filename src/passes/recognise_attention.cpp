// Attention is found from its second product, backwards, with each value seen at an index in that product's terms. For
// heads that `matmul` has folded into one batch, with b < 6, query i and key j:
//
//     p @ v               p at [b, i, j]
//     p = e * (1 / s)     e at [b / 3, b % 3, i, j], and s at [b / 3, b % 3, i, 0]
//     s = sum(e)          over the dimension that j stands in, so this is a softmax along the keys
//     e = exp(x - max(x))
//     x = q @ k * 0.125   the product at [b, i, j]: q does not move with j, nor k with i
//
// So views, casts and repeated heads need no cases of their own. What lies between the first product and x becomes the
// region, and whatever else that reads becomes a further operand.

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "graph/dot.h"
#include "graph/rewrite.h"
#include "passes/passes.h"
#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

using enum ScalarOp;

/// A wider head is a layer of a perceptron, whose weights the blocked product reads better.
constexpr int64_t kMaxHeadSize = 512;
constexpr int64_t kFewKeys = 1024;
/// In multiply-adds for one query.
constexpr int64_t kTinyHead = 256;
constexpr int kMaxScoreSteps = 128;

/// A value at an index, which is in the variables of the scores' dimensions.
struct Element {
  ValueId value;
  Shape index;
  bool operator==(const Element&) const = default;
};

bool mentions(const Shape& index, const Expr& variable) {
  return std::ranges::any_of(index,
                             [&](const Expr& entry) { return std::ranges::count(variables(entry), variable) > 0; });
}

Shape with_last_two(Shape shape, const Expr& rows, const Expr& columns) {
  shape.end()[-2] = rows;
  shape.back() = columns;
  return shape;
}

bool is_matrix_product(const Node& node) {
  return node.is<op::Dot>() && !is_convolution(node) && math_dtype(node.dtype) == DType::Float32;
}

/// What is needed to build the node.
struct Match {
  Shape scores;  ///< their sizes
  bool is_transposed;
  op::Attention how = {};
  /// Each operand is a view of the value, with the index for its map.
  std::vector<std::pair<Element, Shape>> operands = {};
  GraphBuilder region = {};
};

class Matcher {
 public:
  /// `side` is the operand of the Dot that may be the weights.
  Matcher(const Graph& graph, const std::vector<int>& uses, ValueId dot, int side)
      : graph_(graph),
        uses_(uses),
        dot_(dot),
        side_(side),
        match_{with_last_two(graph[dot].sizes, graph[dot].sizes.end()[side - 2], depth_of(graph, graph[dot])),
               side == 1},
        index_(index_variables(Role::Dim, match_.scores)) {}

  std::optional<Match> run() && {
    const std::optional<Element> score = score_under({graph_[dot_].operands[side_], oriented(index_)});
    if (!score || !known_at_most(2, match_.scores.back())) return {};
    const std::optional<ValueId> product = product_under(score->value);
    if (!product || !find_dependents(*product)) return {};
    match_.operands.resize(op::Attention::kFactors);
    match_.region.input(0, DType::Float32, kHost, {}, {});
    const std::optional<ValueId> result = copy_into_region(*score);
    if (!result) return {};
    match_.region.signature().outputs.push_back({*result, 0, {}});
    const Shape sizes = with_last_two(match_.scores, match_.scores.back(), graph_[dot_].sizes.end()[-1 - side_]);
    match_.operands[2] = {{graph_[dot_].operands[1 - side_], oriented(index_variables(Role::Dim, sizes))}, sizes};
    return std::move(match_);
  }

 private:
  const Expr& query() const { return index_.end()[-2]; }
  const Expr& key() const { return index_.back(); }
  Shape oriented(const Shape& index) const {
    return side_ == 0 ? index : with_last_two(index, index.back(), index.end()[-2]);
  }

  Element operand(const Element& of, int position) const {
    const Node& node = graph_[of.value];
    return {node.operands[position], operand_index(graph_, node, position, of.index)};
  }

  /// Under its views, copies and casts between floats. A rounding that the second product would not make stays.
  Element source(Element element) const {
    for (;; element = operand(element, 0)) {
      const Node& node = graph_[element.value];
      const bool is_wide_enough = is_half(node.dtype) ? node.dtype == graph_[dot_].dtype : is_float(node.dtype);
      const bool converts = node.applies(Cast) && is_wide_enough && is_float(graph_[node.operands[0]].dtype);
      if (!node.is<op::View>() && !node.applies(Copy) && !converts) return element;
    }
  }
  Element source_of(const Element& of, int position) const { return source(operand(of, position)); }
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

  /// Steps from `max(score) == -infinity ? 0 : y` to y, and says whether it did.
  bool skip_guard(Element& element, const Element& score) const {
    if (!applies(element, Select) || !equals(source_of(element, 1), 0)) return false;
    const Element test = source_of(element, 0);
    if (!applies(test, Eq) || !equals(source_of(test, 1), -std::numeric_limits<double>::infinity()) ||
        !totals(source_of(test, 0), Max, score))
      return false;
    element = source_of(element, 2);
    return true;
  }

  /// What `weight` is the softmax of.
  std::optional<Element> score_under(Element weight) {
    weight = source(weight);
    if (!applies(weight, Mul) && !applies(weight, Div)) return {};
    const Element power = source_of(weight, 0);
    if (!applies(power, Exp) || !applies(source_of(power, 0), Sub)) return {};
    const Element score = operand(source_of(power, 0), 0);
    Element largest = source_of(source_of(power, 0), 1);
    Element sum = source_of(weight, 1);
    match_.how.zeroes_masked_rows = skip_guard(largest, score);
    if (match_.how.zeroes_masked_rows && !(applies(weight, Mul) && skip_guard(sum, score))) return {};
    if (applies(weight, Mul)) {
      if (!applies(sum, Div) || !equals(source_of(sum, 0), 1)) return {};
      sum = source_of(sum, 1);
    }
    const bool is_softmax = totals(largest, Max, score) && totals(sum, Add, power);
    return is_softmax && graph_[score.value].dtype == DType::Float32 ? std::optional(score) : std::nullopt;
  }

  /// The last product with an element for each score that those are computed from, element by element.
  std::optional<ValueId> product_under(ValueId score) const {
    std::set<ValueId> waiting{score};
    for (int steps = 0; !waiting.empty() && steps < kMaxScoreSteps; ++steps) {
      const ValueId value = waiting.extract(*waiting.rbegin()).value();
      const Node& node = graph_[value];
      if (is_matrix_product(node) && element_count(node.sizes) == element_count(match_.scores)) return value;
      if (node.is<op::Apply>() || node.is<op::View>()) waiting.insert(node.operands.begin(), node.operands.end());
    }
    return {};
  }

  /// False if something but the weights needs one of the values that follow from the product.
  bool find_dependents(ValueId product) {
    inner_uses_[product] = 0;
    for (ValueId value = product + 1; value < dot_; ++value) {
      if (uses_[value] == 0) continue;
      for (const ValueId used : graph_[value].operands) {
        if (!inner_uses_.contains(used)) continue;
        ++inner_uses_[used];
        inner_uses_.try_emplace(value);
      }
    }
    ++inner_uses_[graph_[dot_].operands[side_]];
    return std::ranges::all_of(inner_uses_, [&](const auto& entry) { return entry.second == uses_[entry.first]; });
  }

  ValueId capture(const Element& element) {
    const Node& node = graph_[element.value];
    if (const auto* constant = node.as<op::Constant>())
      return match_.region.constant(constant->value, node.dtype, kHost, {});
    match_.operands.emplace_back(element, match_.scores);
    const int position = static_cast<int>(match_.operands.size()) - op::Attention::kFactors;
    return match_.region.input(position, node.dtype, kHost, {}, {});
  }

  /// Nothing unless each score is made from one element of the product.
  std::optional<ValueId> copy_into_region(const Element& element) {
    const Node& node = graph_[element.value];
    if (!inner_uses_.contains(element.value)) return capture(element);
    if (const auto known = copies_.find(element.value); known != copies_.end())
      return known->second.index == element.index ? std::optional(known->second.value) : std::nullopt;
    std::optional<ValueId> copy;
    if (node.is<op::View>()) {
      copy = copy_into_region(operand(element, 0));
    } else if (node.is<op::Apply>()) {
      Node scalar{node.op, node.dtype, kHost};
      for (int k = 0; k < node.operands.size(); ++k) {
        const std::optional<ValueId> used = copy_into_region(operand(element, k));
        if (!used) return {};
        scalar.operands.push_back(*used);
      }
      copy = match_.region.add(std::move(scalar));
    } else if (element.value == inner_uses_.begin()->first && take_factors(element)) {
      copy = finished(element);
    }
    if (copy) copies_[element.value] = {*copy, element.index};
    return copy;
  }

  /// False unless one factor is the same for all keys, and the other for all queries.
  bool take_factors(const Element& product) {
    const Node& node = graph_[product.value];
    const Expr depth = depth_of(graph_, node);
    const auto factor = [&](int side) {
      Shape index = product.index;
      index.end()[-1 - side] = 0;
      return Element{node.operands[side], index};
    };
    const int of_keys = mentions(factor(0).index, key()) ? 0 : 1;
    if (mentions(factor(1 - of_keys).index, key()) || mentions(factor(of_keys).index, query())) return false;
    for (const int position : {0, 1}) {
      const Shape sizes = with_last_two(match_.scores, match_.scores.end()[position - 2], depth);
      const Shape own = index_variables(Role::Dim, sizes);
      const int side = position == 0 ? 1 - of_keys : of_keys;
      Element element = factor(side);
      const Shape renamed = with_last_two(own, own.end()[-2], own.end()[-2]);
      for (Expr& entry : element.index) entry = substitute(entry, Role::Dim, renamed);
      element.index.end()[-1 - side] = own.back();
      match_.operands[position] = {element, sizes};
    }
    return known_at_most(2, depth) && node.as<op::Dot>()->alpha != 0 && has_finite_scale(node);
  }

  /// The region's first input with the product's scale and addend, rounded.
  ValueId finished(const Element& product) {
    const Node& node = graph_[product.value];
    const op::Dot& dot = *node.as<op::Dot>();
    GraphBuilder& region = match_.region;
    const auto number = [&](double value) { return region.constant(value, DType::Float32, kHost, {}); };
    ValueId total = dot.alpha == 1 ? 0 : region.apply(Mul, {0, number(dot.alpha)});
    if (node.operands.size() > 2 && dot.beta != 0) {
      const Shape index(product.index.end() - std::ssize(graph_[node.operands[2]].sizes), product.index.end());
      const ValueId addend = region.cast(capture({node.operands[2], index}), DType::Float32);
      total = dot.beta == 1 ? region.apply(Add, {total, addend}) : region.apply(Fma, {addend, number(dot.beta), total});
    }
    return region.cast(total, node.dtype);
  }

  const Graph& graph_;
  const std::vector<int>& uses_;
  ValueId dot_;
  int side_;
  Match match_;
  Shape index_;
  /// By value that follows from the first product, that included: its uses on the way to the second.
  std::map<ValueId, int> inner_uses_;
  std::map<ValueId, Element> copies_;  ///< what stands for each of them in the region, and at which index
};

ValueId build(Rewriter& out, const Node& dot, Match match) {
  const Shape sizes = with_last_two(match.scores, match.scores.end()[-2], match.operands[2].second.back());
  Node node{match.how, DType::Float32, dot.device, sizes};
  for (const auto& [element, own] : match.operands)
    node.operands.push_back(out.view(out.renamed(element.value), own, element.index));
  node.regions = {std::make_shared<const Graph>(std::move(match.region).finish())};
  const ValueId result = out.cast(out.add(std::move(node)), dot.dtype);
  const Shape index = index_variables(Role::Dim, dot.sizes);
  return match.is_transposed ? out.view(result, dot.sizes, with_last_two(index, index.back(), index.end()[-2]))
                             : result;
}

bool is_worth_generating(const Match& match, const Node& dot, Matmul wish, const TargetInfo& target,
                         FusionPolicy& policy) {
  if (wish == Matmul::Generated) return true;
  const int64_t keys = match.scores.back().hint();
  const int64_t depth = match.operands[1].second.back().hint();
  const int64_t features = match.operands[2].second.back().hint();
  const int64_t scores = element_count(match.scores).hint();
  if (scores * (depth + features) < kMinMultiplyAdds) return false;
  // Separate products share out the keys of one query, and vectorise across tiny heads. A library's attention does
  // neither.
  const bool fills_machine =
      (scores / keys >= target.cores || keys <= kFewKeys) && keys * (depth + features) >= kTinyHead;
  const bool is_faster = std::max(depth, features) <= kMaxHeadSize && target.has_fastest_schedule(dot.dtype) &&
                         (fills_machine || !dot.as<op::Dot>()->fallback);
  const double seconds = static_cast<double>(scores * (depth + features)) / target.multiply_adds_per_second(dot.dtype);
  return policy.should_fuse(FusionPolicy::Kind::Dot, is_faster, seconds, [&] {
    const std::string subject =
        text("attention ", dot.dtype, '[', join(hinted(match.scores)), "] of ", depth, " and ", features);
    return FusionPolicy::Identity{fingerprint(text(subject, match.region.graph())), subject};
  });
}

}  // namespace

Graph& recognise_attention(Graph& graph, Matmul wish, const Targets& targets, FusionPolicy& policy) {
  if (wish == Matmul::Library) return graph;
  const std::vector<int> uses = count_uses(graph);
  std::map<ValueId, Match> matches;
  std::map<ValueId, Graph> regions;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (uses[value] == 0) continue;
    if (const auto* result = node.as<op::Result>(); result != nullptr && result->position == 0) {
      const Node& call = graph[node.operands[0]];
      if (!call.is<op::Call>() || !call.as<op::Call>()->attends || uses[node.operands[0]] > 1) continue;
      Graph region = *call.regions[0];
      if (std::ranges::any_of(recognise_attention(region, wish, targets, policy).nodes, &Node::is<op::Attention>))
        regions[value] = std::move(region);
    }
    if (!is_matrix_product(node) || node.operands.size() > 2 || node.as<op::Dot>()->alpha != 1) continue;
    const std::shared_ptr<const Target> target = targets(node.device);
    for (int side = 0; side < 2 && target->info().has_attention_schedule && !matches.contains(value); ++side) {
      std::optional<Match> match = Matcher(graph, uses, value, side).run();
      if (match && is_worth_generating(*match, node, wish, target->info(), policy))
        matches.emplace(value, std::move(*match));
    }
  }
  if (matches.empty() && regions.empty()) return graph;
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           if (matches.contains(value)) return build(out, node, std::move(matches.at(value)));
           if (regions.contains(value)) return out.inline_region(regions.at(value), graph[graph[value].operands[0]]);
           return {};
         });
}

}  // namespace fusile
