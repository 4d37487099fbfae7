#include "passes/score_region.h"

#include <algorithm>
#include <map>

#include "graph/dot.h"
#include "passes/finish_product.h"

namespace fusile {
namespace {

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

}  // namespace

std::optional<AttentionMatch> with_score_region(const Graph& graph, AttentionMatch match, std::vector<ValueId> products,
                                                const Element& score,
                                                const std::optional<AttentionMatch::Operand>& values) {
  return RegionWriter(graph, std::move(match), std::move(products)).run(score, values);
}

}  // namespace fusile
