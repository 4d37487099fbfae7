// cuBLAS is three to seven times slower on 16-bit rows that are no multiple of 16 bytes long, as for a vocabulary of
// 50,257 words. Aligned strides alone do not help. So the operands are padded with zeros, and the result is cut:
//
//     [4096, 1001] @ [1001, 2003]    becomes    ([4096, 1008] @ [1008, 2008])[:, :2003]
//
// That copies the result. A large linear layer avoids even that: see `by_phase`.

#include <algorithm>

#include "graph/dot.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

namespace fusile {
namespace {

/// The time that alignment saves, as a multiple of the aligned product's. Odd rows are the slowest.
constexpr double kGain = 1.5;
constexpr double kGainIfOdd = 6;
/// A smaller result would leave each core idle for much of its product's time.
constexpr int64_t kMinPhaseElementsPerCore = 125'000;

/// A matrix, as the library is handed it.
struct Matrix {
  ValueId value;
  Shape strides;

  bool is_transposed() const { return strides[0] == 1 && strides[1] != 1; }
};

class Padder {
 public:
  Padder(GraphBuilder& out, const Node& dot, int alignment, const TargetInfo& target)
      : out_(out), dot_(dot), target_(target), alignment_(alignment), left_(operand(0)), right_(operand(1)) {
    // Only a size that runs along memory needs padding.
    if (left_.is_transposed()) more_rows_ = shortfall(dot.sizes[0]);
    if (!left_.is_transposed() || right_.is_transposed()) more_depth_ = shortfall(depth());
    more_columns_ = shortfall(dot.sizes[1]);
  }

  std::optional<ValueId> run() {
    if (more_rows_ + more_depth_ + more_columns_ == 0 || !pays()) return {};
    const int64_t period = dot_.sizes[1].hint() % 2 != 0 ? alignment_ : alignment_ / 2;
    if (can_go_by_phase(period)) return by_phase(period);
    std::vector operands{padded(left_, more_rows_, more_depth_), padded(right_, more_depth_, more_columns_)};
    if (dot_.operands.size() > 2) operands.push_back(padded_addend());
    const ValueId product = multiply(operands);
    return out_.slice(out_.slice(product, 0, 0, dot_.sizes[0]), 1, 0, dot_.sizes[1]);
  }

 private:
  Matrix operand(int k) const { return {dot_.operands[k], dot_.as<op::Dot>()->fallback.value().operand_strides[k]}; }
  Expr depth() const { return out_[left_.value].sizes[1]; }
  int64_t shortfall(const Expr& size) const { return size.constant() ? mod(-size, alignment_).hint() : 0; }

  bool pays() const {
    const auto m = static_cast<double>(dot_.sizes[0].hint());
    const auto k = static_cast<double>(depth().hint());
    const auto n = static_cast<double>(dot_.sizes[1].hint());
    const double gain = (more_rows_ | more_depth_ | more_columns_) % 2 != 0 ? kGainIfOdd : kGain;
    const auto copying = [&](double elements, int64_t added) {
      const double bytes = 2 * elements * byte_size(dot_.dtype);
      return added == 0 ? 0 : target_.launch_seconds + bytes / target_.bytes_per_second / gain;
    };
    return m * k * n / target_.multiply_adds_per_second(dot_.dtype) >= copying(m * k, more_rows_ + more_depth_) +
                                                                           copying(k * n, more_depth_ + more_columns_) +
                                                                           copying(m * n, more_rows_ + more_columns_);
  }

  Matrix laid_out(ValueId value, bool is_transposed) {
    const Shape sizes = out_[value].sizes;
    Matrix matrix{value, is_transposed ? Shape{1, sizes[0]} : contiguous_strides(sizes)};
    out_.prefer_strides(value, matrix.strides);
    return matrix;
  }

  ValueId with_zeros(ValueId value, int dim, int64_t count) {
    Shape sizes = out_[value].sizes;
    sizes[dim] = count;
    return count == 0 ? value : out_.cat({value, out_.constant(0.0, dot_.dtype, dot_.device, sizes)}, dim);
  }

  Matrix padded(const Matrix& matrix, int64_t rows, int64_t columns) {
    if (rows + columns == 0) return matrix;
    // The inner dimension goes first, so that the rows which the outer one adds are whole.
    const bool is_transposed = matrix.is_transposed();
    return laid_out(is_transposed ? with_zeros(with_zeros(matrix.value, 0, rows), 1, columns)
                                  : with_zeros(with_zeros(matrix.value, 1, columns), 0, rows),
                    is_transposed);
  }

  /// A dimension that is broadcast stays as it is.
  Matrix padded_addend() {
    const Matrix addend = operand(2);
    const Shape sizes = out_[addend.value].sizes;
    ValueId value = addend.value;
    for (int dim = static_cast<int>(sizes.size()) - 1; dim >= 0; --dim) {
      if (sizes[dim] != 1) value = with_zeros(value, dim, dim + 1 == sizes.size() ? more_columns_ : more_rows_);
    }
    return value == addend.value ? addend : laid_out(value, false);
  }

  ValueId multiply(const std::vector<Matrix>& operands) {
    Node node{dot_.op, dot_.dtype, dot_.device, {out_[operands[0].value].sizes[0], out_[operands[1].value].sizes[1]}};
    op::Dot::Fallback& fallback = std::get<op::Dot>(node.op).fallback.value();
    node.eager_strides = fallback.strides = contiguous_strides(node.sizes);
    for (size_t k = 0; k < operands.size(); ++k) {
      node.operands.push_back(operands[k].value);
      fallback.operand_strides[k] = operands[k].strides;
    }
    return out_.add(std::move(node));
  }

  /// With a shorter period, the pieces would be too few to be made in place.
  bool can_go_by_phase(int64_t period) const {
    const bool is_linear_layer = right_.is_transposed() && !left_.is_transposed() && dot_.operands.size() == 2;
    const bool fills_the_device = element_count(dot_.sizes).hint() >= period * kMinPhaseElementsPerCore * target_.cores;
    return is_linear_layer && fills_the_device && more_rows_ + more_depth_ == 0 &&
           dot_.sizes[1].hint() >= 4 * alignment_ && exact_div(dot_.sizes[0], period);
  }

  /// Writes straight into rows of odd length. Every `period`-th row starts alike, so the aligned parts of those rows
  /// are one aligned product. The few columns at the ends of all rows are one more.
  ValueId by_phase(int64_t period) {
    const int64_t width = dot_.sizes[1].hint();
    const auto columns = [&](ValueId matrix, int64_t first, int64_t end) {
      return out_.slice(matrix, 1, first, end - first);
    };
    const ValueId rim =
        out_.cat({columns(right_.value, 0, alignment_), columns(right_.value, width - alignment_, width)}, 1);
    const ValueId ends = multiply({left_, laid_out(rim, true)});
    std::vector<ValueId> pieces;
    for (int64_t phase = 0; phase < period; ++phase) {
      const auto rows = [&](ValueId matrix) {
        return out_.slice(matrix, 0, phase, floor_div(dot_.sizes[0], period), period);
      };
      const int64_t head = shortfall(phase * width);
      const int64_t tail = (width - head) % alignment_;
      pieces.push_back(columns(rows(ends), 0, head));
      pieces.push_back(multiply({{rows(left_.value), {left_.strides[0] * period, left_.strides[1]}},
                                 {columns(right_.value, head, width - tail), right_.strides}}));
      pieces.push_back(columns(rows(ends), 2 * alignment_ - tail, 2 * alignment_));
    }
    return out_.reshape(laid_out(out_.cat(pieces, 1), false).value, dot_.sizes);
  }

  GraphBuilder& out_;
  const Node& dot_;
  const TargetInfo& target_;
  int64_t alignment_;
  Matrix left_;
  Matrix right_;
  int64_t more_rows_ = 0;
  int64_t more_depth_ = 0;
  int64_t more_columns_ = 0;
};

}  // namespace

Graph& pad_dots(Graph& graph, const Targets& targets) {
  const auto alignment_of = [&](const Node& node) {
    return node.sizes.size() == 2 ? habits_of(graph, node).row_alignment : 1;
  };
  if (std::ranges::all_of(graph.nodes, [&](const Node& node) { return alignment_of(node) == 1; })) return graph;
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           const int alignment = alignment_of(graph[value]);
           return alignment == 1 ? std::nullopt : Padder(out, node, alignment, targets(node.device)->info()).run();
         });
}

}  // namespace fusile
