#pragma once

#include <set>

#include "graph/rewrite.h"
#include "passes/passes.h"

namespace fusile {

/// How a Dot, a Reduce, a Scatter or the gradient of the scores, the *root*, can be computed by an Attention node.
struct AttentionMatch {
  /// A view of the value.
  struct Operand {
    ValueId value;
    Shape map;
    Shape sizes;
    int depth_dim = -1;  ///< of the value, if it is a factor of the scores
  };

  op::Attention how = {};
  Shape scores = {};  ///< their sizes
  /// The Dots that the scores are made from. The first is under the softmax. One may be read at several places.
  std::vector<ValueId> products = {};
  /// A sum along the keys has no values among them.
  std::vector<Operand> operands = {};
  Graph region = {};
  /// For a Scatter, the index of its Updates at that of the scores.
  Shape of_updates = {};
  Expr features = 1;
  DType dtype = DType::Float32;  ///< of the root's product
  bool is_transposed = false;    ///< the root is a Dot, and the weights are its second operand
  bool sums_infinities = false;  ///< a total of exponentials is not shifted by a largest score of +infinity
};

/// How far the search for a product goes back.
constexpr int kMaxScoreSteps = 128;

inline Shape with_last_two(Shape shape, const Expr& rows, const Expr& columns) {
  shape.end()[-2] = rows;
  shape.back() = columns;
  return shape;
}

inline bool is_exp(const Node& node) { return node.applies(ScalarOp::Exp) || node.applies(ScalarOp::ApproxExp); }
inline bool is_elementwise(const Node& node) { return node.is<op::Apply>() || node.is<op::View>(); }

/// By value: whether it is made element by element from a product, or else from the exponential of a shifted one.
enum class ScoreKind : uint8_t { None, Score, Weight };
std::vector<ScoreKind> find_scores(const Graph& graph, bool passes_cats = false);

/// Where a softmax is taken of scores that a Cat joins along the keys, does the work on each piece apart. That sums in
/// another order. Scores of up to `longest_kept` queries or keys stay joined.
Graph& split_joined_scores(Graph& graph, int64_t longest_kept);

/// By value: the last exponential of a shifted score that it is made from, by elementwise work and reductions. That
/// tells the attentions of a graph apart.
constexpr ValueId kNoPower = -1;
std::vector<ValueId> find_powers(const Graph& graph, std::span<const ScoreKind> kinds);

/// Whether it is a Scatter that adds floats of up to 32 bits, and has so many updates that they should not be stored.
bool adds_many(const Graph& graph, const Node& node, Matmul wish);

/// The `stored` products may only be read as further operands.
std::optional<AttentionMatch> match_attention(const Graph& graph, ValueId root, std::span<const ScoreKind> kinds,
                                              const std::set<ValueId>& stored);

/// What stands in for the root.
ValueId build_attention(Rewriter& out, const Node& root, const AttentionMatch& match);

}  // namespace fusile
