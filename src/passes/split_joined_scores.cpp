// Scores that a Cat joins along the keys, to other scores or to a column of sinks, have no one product. So the work on
// them is done piece by piece, and each piece is then attention with statistics from outside:
//
//     c = cat(q @ k, sink)            x = q @ k
//     m = max(c)                      m = max(max(x), sink)
//     s = sum(exp(c - m))             s = sum(exp(x - m)) + exp(sink - m)
//     (exp(c - m) / s)[:-1] @ v       (exp(x - m) / s) @ v

#include <algorithm>
#include <map>

#include "graph/dot.h"
#include "passes/attention_match.h"

namespace fusile {
namespace {

/// Where a value's pieces meet.
struct Joint {
  int dim;
  Shape edges;  ///< from 0 to the size
};
using Joints = std::map<ValueId, Joint>;

/// The only entry of the view's map that has the dimension, if that is the position plus a fixed offset.
std::optional<int> dim_under(const Node& view, int dim) {
  const Shape& map = view.as<op::View>()->map;
  const Expr position = index_variables(Role::Dim, view.sizes)[dim];
  const auto moves = [&](const Expr& entry) { return mentions({entry}, position); };
  if (position == 0 || std::ranges::count_if(map, moves) != 1) return {};
  const auto entry = std::ranges::find_if(map, moves);
  return (*entry - position).mentions(Role::Dim) ? std::nullopt : std::optional<int>(entry - map.begin());
}

/// The Cats of long products that a softmax is taken of, and what is made from them element by element.
Joints find_joints(const Graph& graph, int64_t longest_kept) {
  const std::vector<ScoreKind> kinds = find_scores(graph, true);
  std::vector<bool> is_exponent(graph.size());
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    const bool is_power = is_exp(node) && kinds[value] == ScoreKind::Weight;
    if (!is_power && !(is_exponent[value] && is_elementwise(node))) continue;
    for (const ValueId used : node.operands) is_exponent[used] = true;
  }
  const auto is_long = [&](ValueId piece) {
    const Shape& sizes = graph[piece].sizes;
    return kinds[piece] == ScoreKind::Score && sizes.size() >= 2 &&
           !known_at_most(min(sizes.end()[-2], sizes.back()), longest_kept);
  };
  Joints joints;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    const auto joined = std::ranges::find_if(node.operands, [&](ValueId used) { return joints.contains(used); });
    if (const auto* cat = node.as<op::Cat>()) {
      if (!is_exponent[value] || cat->dim + 1 != node.sizes.size() || std::ranges::none_of(node.operands, is_long))
        continue;
      Shape edges{0};
      for (const ValueId piece : node.operands) edges.push_back(edges.back() + graph[piece].sizes.back());
      joints[value] = {cat->dim, edges};
    } else if (joined != node.operands.end() && node.is<op::Apply>()) {
      joints[value] = joints.at(*joined);
    } else if (joined != node.operands.end() && node.is<op::View>()) {
      const Joint& under = joints.at(*joined);
      for (int dim = 0; dim < std::ssize(node.sizes); ++dim) {
        if (dim_under(node, dim) == under.dim && node.sizes[dim] == under.edges.back())
          joints[value] = {dim, under.edges};
      }
    }
  }
  return joints;
}

/// Takes slices of the new graph's values from their pieces.
class Slicer {
 public:
  explicit Slicer(GraphBuilder& out) : out_(out) {}

  ValueId slice(ValueId value, int dim, const Expr& start, const Expr& length) {
    return through(value, dim, start, length).value_or(out_.slice(value, dim, start, length));
  }

 private:
  /// Nothing unless that spares a Cat.
  std::optional<ValueId> through(ValueId value, int dim, const Expr& start, const Expr& length) {
    const auto key = std::tuple(value, dim, to_text(start), to_text(length));
    if (!known_.contains(key)) known_.emplace(key, derive(Node(out_[value]), dim, start, length));
    return known_.at(key);
  }

  std::optional<ValueId> through_view(const Node& view, int dim, const Expr& start, const Expr& length) {
    const std::optional<int> under = dim_under(view, dim);
    if (!under) return {};
    Shape map = view.as<op::View>()->map;
    const Expr position = index_variables(Role::Dim, view.sizes)[dim];
    const std::optional<ValueId> part = through(view.operands[0], *under, map[*under] - position + start, length);
    if (!part) return {};
    Shape sizes = view.sizes;
    sizes[dim] = length;
    map[*under] = index_variables(Role::Dim, sizes)[dim];
    return out_.view(*part, sizes, map);
  }

  std::optional<ValueId> derive(Node node, int dim, Expr start, const Expr& length) {
    if (node.is<op::View>()) return through_view(node, dim, start, length);
    if (const auto* cat = node.as<op::Cat>(); cat != nullptr && cat->dim == dim) {
      for (const ValueId piece : node.operands) {
        const Expr size = out_[piece].sizes[dim];
        if (known_at_most(0, start) && known_at_most(start + length, size)) return slice(piece, dim, start, length);
        start = start - size;
      }
    }
    const auto is_joined = [&](ValueId used) { return through(used, dim, start, length).has_value(); };
    if (!node.is<op::Apply>() || std::ranges::none_of(node.operands, is_joined)) return {};
    for (ValueId& used : node.operands) used = slice(used, dim, start, length);
    node.sizes[dim] = length;
    node.eager_strides = {};
    return out_.add(std::move(node));
  }

  GraphBuilder& out_;
  std::map<std::tuple<ValueId, int, std::string, std::string>, std::optional<ValueId>> known_;
};

ValueId product_like(GraphBuilder& out, Node dot, ValueId left, ValueId right) {
  dot.operands = {left, right};
  dot.sizes = out[left].sizes;
  dot.sizes.back() = out[right].sizes.back();
  dot.eager_strides = {};
  if (auto& fallback = std::get<op::Dot>(dot.op).fallback) {
    fallback->operand_strides = {contiguous_strides(out[left].sizes), contiguous_strides(out[right].sizes)};
    fallback->strides = contiguous_strides(dot.sizes);
  }
  return out.add(std::move(dot));
}

/// What stands in for a node whose first operand has the joint.
std::optional<ValueId> by_pieces(GraphBuilder& out, Slicer& slicer, const Node& node, const Joint& joint) {
  const auto each = [&](const auto& compute) {
    std::vector<ValueId> results;
    for (size_t k = 1; k < joint.edges.size(); ++k) {
      const auto piece = [&](int position, int dim) {
        return slicer.slice(node.operands[position], dim, joint.edges[k - 1], joint.edges[k] - joint.edges[k - 1]);
      };
      results.push_back(compute(piece));
    }
    return results;
  };
  const auto combined = [&](ScalarOp combine, std::vector<ValueId> parts) {
    for (size_t k = 1; k < parts.size(); ++k) parts[0] = out.apply(combine, {parts[0], parts[k]});
    return parts[0];
  };
  const int last = static_cast<int>(node.sizes.size()) - 1;
  if (const auto* how = node.as<op::Reduce>(); how != nullptr && std::ranges::count(how->dims, joint.dim) > 0) {
    const auto reduced = [&](const auto& piece) { return out.reduce(how->combine, piece(0, joint.dim), how->dims); };
    return combined(how->combine, each(reduced));
  }
  for (size_t k = 1; node.is<op::View>() && k < joint.edges.size(); ++k) {
    Shape map = node.as<op::View>()->map;
    const Expr length = joint.edges[k] - joint.edges[k - 1];
    map[joint.dim] = map[joint.dim] - joint.edges[k - 1];
    if (known_at_most(0, map[joint.dim]) && known_less(map[joint.dim], length))
      return out.view(slicer.slice(node.operands[0], joint.dim, joint.edges[k - 1], length), node.sizes, map);
  }
  if (!node.is<op::Dot>() || is_convolution(node) || node.operands.size() > 2) return {};
  if (joint.dim == last - 1) {
    const auto rows = [&](const auto& piece) { return product_like(out, node, piece(0, last - 1), node.operands[1]); };
    return out.cat(each(rows), last - 1);
  }
  // A 16-bit product would be rounded for each piece.
  if (joint.dim != last || is_half(node.dtype)) return {};
  return combined(ScalarOp::Add, each([&](const auto& piece) {
                    const ValueId weights = piece(0, last);
                    return product_like(out, node, weights, piece(1, last - 1));
                  }));
}

}  // namespace

Graph& split_joined_scores(Graph& graph, int64_t longest_kept) {
  if (std::ranges::none_of(graph.nodes, [](const Node& node) { return node.is<op::Cat>(); })) return graph;
  const Joints joints = find_joints(graph, longest_kept);
  // Without a product after the softmax, these are logits and no scores.
  const auto attends = [&](const Node& node) {
    if (!node.is<op::Dot>()) return false;
    std::vector<ValueId> sources = node.operands;
    for (int k = 0; k < std::min<int64_t>(std::ssize(sources), kMaxScoreSteps); ++k) {
      if (joints.contains(sources[k])) return true;
      const Node& source = graph[sources[k]];
      if (is_elementwise(source)) sources.insert(sources.end(), source.operands.begin(), source.operands.end());
    }
    return false;
  };
  if (joints.empty() || std::ranges::none_of(graph.nodes, attends)) return graph;

  std::optional<Slicer> slicer;
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           if (!slicer) slicer.emplace(out);
           if (node.operands.empty() || !joints.contains(graph[value].operands[0])) return {};
           return by_pieces(out, *slicer, node, joints.at(graph[value].operands[0]));
         });
}

}  // namespace fusile
