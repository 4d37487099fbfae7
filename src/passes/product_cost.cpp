#include "passes/product_cost.h"

#include <algorithm>

#include "graph/dot.h"
#include "graph/prologues.h"
#include "passes/passes.h"

namespace fusile {
namespace {

// These are fitted to an H100.

constexpr int64_t kTileSide = 128;
constexpr int64_t kTileGrain = 32;
/// How much of an epilogue's time adds to the product's. Few threads wait for its loads, so those count for more.
constexpr double kShownWork = 0.6;
constexpr double kShownLoads = 1.5;
constexpr double kShownLoadsIfPersistent = 1;
constexpr double kShownStores = 0.5;
/// Each block expands its part of a quantised weight again. Waiting for those loads, and each addition, slow it so
/// much.
constexpr double kCostOfExpanding = 0.25;
constexpr double kCostOfExpandingWork = 0.2;
/// Of a library's rate in matrix products, what it has in convolutions, and in those that it must pad the channels of.
constexpr double kShareInConvolutions = 0.87;
constexpr double kShareWithOddChannels = 0.2;
/// Calling it for a convolution, and launching a kernel after that, take the host as long as so many launches.
constexpr int kLaunchesOfConvolution = 3;
/// A smaller gain is not worth the time to compile.
constexpr double kLeastGain = 0.05;

/// A tile of such a factor would be the same throughout, so the product is no GEMM.
bool is_broadcast(const Graph& graph, const Node& dot, ValueId factor) {
  const Node& node = graph[factor];
  const Shape index = index_variables(Role::Dim, node.sizes);
  const auto is_repeated = [&](const Expr& along) { return along != 0 && !mentions(node.as<op::View>()->map, along); };
  return node.is<op::View>() &&
         std::any_of(is_convolution(dot) ? index.begin() : index.end() - 2, index.end(), is_repeated);
}

/// A product and its epilogue, in seconds.
class ProductTimes {
 public:
  ProductTimes(const Graph& graph, const Node& dot, const std::optional<Epilogue>& epilogue, const TargetInfo& target)
      : graph_(graph), dot_(dot), epilogue_(epilogue), target_(target), shape_(shape_of(graph, dot)) {
    if (is_convolution(dot))
      shape_.depth = shape_.depth / std::max<int64_t>(channels(), 1) * round_up(channels(), lanes());
  }

  /// Whether the rows of the result, and of a matrix product's factors, are whole vectors.
  bool is_aligned() const {
    const auto has_whole_rows = [&](int side) {
      const Shape& strides = dot_.as<op::Dot>()->fallback.value().operand_strides[side];
      const Shape& sizes = graph_[dot_.operands[side]].sizes;
      for (size_t dim = 0; dim < sizes.size(); ++dim) {
        if ((strides[dim] == 1 ? sizes[dim] : strides[dim]).hint() % lanes() != 0 && sizes[dim] != 1) return false;
      }
      return true;
    };
    return shape_.rows > 1 && shape_.columns % lanes() == 0 &&
           (is_convolution(dot_) || (has_whole_rows(0) && has_whole_rows(1)));
  }

  double called() const {
    double rate = target_.multiply_adds_per_second(dot_.dtype);
    if (is_convolution(dot_)) rate *= channels() % lanes() == 0 ? kShareInConvolutions : kShareWithOddChannels;
    const auto multiply_adds = static_cast<double>(shape_.batch * shape_.rows * shape_.columns * shape_.depth);
    double seconds = std::max(multiply_adds / rate, moving(factor_bytes() + dot_.hinted_bytes()));
    // It would be given a copy of the image in its own layout, where the schedule reads either.
    if (is_convolution(dot_) && depth_of(graph_, dot_).hint() == channels() &&
        !is_likely_channels_last(graph_, dot_.operands[0]))
      seconds += moving(2 * graph_[dot_.operands[0]].hinted_bytes());
    seconds += moving(expanded_bytes());
    if (!epilogue_) return seconds;
    return seconds +
           std::max(moving(dot_.hinted_bytes() + epilogue_->loaded_bytes + epilogue_->stored_bytes), working()) +
           (is_convolution(dot_) ? kLaunchesOfConvolution : 1) * target_.launch_seconds;
  }

  double generated() const {
    // No block shares its sums, so a few tiles take as long as one for each core would.
    const int64_t area = shape_.batch * round_up(shape_.rows, kTileSide / 2) * round_up(shape_.columns, kTileGrain);
    const int64_t padded = std::max(area, target_.cores * kTileSide * kTileSide) * round_up(shape_.depth, kTileGrain);
    const double rate = target_.gemm_instruction(dot_.dtype)->multiply_adds_per_second;
    const double tiled = with_epilogue(slowdown() * static_cast<double>(padded) / rate, kShownLoads);
    return may_overlap() ? std::min(tiled, persistent()) : tiled;
  }

 private:
  double with_epilogue(double multiplying, double shown_loads) const {
    if (!epilogue_) return std::max(multiplying, moving(factor_bytes() + dot_.hinted_bytes()));
    const int64_t kept = epilogue_->keeps_product ? dot_.hinted_bytes() : 0;
    return std::max(multiplying + kShownWork * working() + shown_loads * moving(epilogue_->loaded_bytes) +
                        kShownStores * moving(kept),
                    moving(factor_bytes() + epilogue_->loaded_bytes + epilogue_->stored_bytes + kept));
  }

  bool may_overlap() const {
    const bool is_plain = is_half(dot_.dtype) && !is_convolution(dot_) && expanded_bytes() == 0;
    return is_plain && epilogue_ && epilogue_->can_overlap && target_.min_persistent_depth > 0 &&
           shape_.depth >= target_.min_persistent_depth;
  }
  /// Each core takes whole tiles of twice the width, two or more, after a start that takes as long as a launch.
  double persistent() const {
    const int64_t tiles = shape_.batch * divide_up(shape_.rows, kTileSide) * divide_up(shape_.columns, 2 * kTileSide);
    const int64_t area =
        std::max<int64_t>(divide_up(tiles, target_.cores), 2) * target_.cores * 2 * kTileSide * kTileSide;
    const double multiplying = static_cast<double>(area * round_up(shape_.depth, 2 * kTileGrain)) /
                               target_.multiply_adds_per_second(dot_.dtype);
    return with_epilogue(multiplying + target_.launch_seconds, kShownLoadsIfPersistent);
  }

  int64_t lanes() const { return std::max(target_.wide_alignment / byte_size(dot_.dtype), 1); }
  int64_t channels() const { return graph_[dot_.operands[0]].sizes[kChannels].hint(); }
  int64_t factor_bytes() const {
    return graph_[dot_.operands[0]].hinted_bytes() + graph_[dot_.operands[1]].hinted_bytes();
  }
  /// Of the factors that are computed from narrower ones, which a library needs in memory.
  int64_t expanded_bytes() const {
    int64_t bytes = 0;
    for (const ValueId factor : {dot_.operands[0], dot_.operands[1]})
      bytes += is_expanded(graph_, factor) ? graph_[factor].hinted_bytes() : 0;
    return bytes;
  }
  double slowdown() const {
    double factor = 1;
    for (const ValueId value : {dot_.operands[0], dot_.operands[1]}) {
      if (is_expanded(graph_, value))
        factor += kCostOfExpanding + kCostOfExpandingWork * static_cast<double>(work_of_expanding(graph_, value));
    }
    return factor;
  }
  double moving(int64_t bytes) const { return static_cast<double>(bytes) / target_.bytes_per_second; }
  double working() const {
    return static_cast<double>(epilogue_.value().work * element_count(dot_.sizes).hint()) /
           target_.additions_per_second;
  }

  const Graph& graph_;
  const Node& dot_;
  const std::optional<Epilogue>& epilogue_;
  const TargetInfo& target_;
  ProductShape shape_;
};

}  // namespace

bool is_faster_with_epilogue(const Graph& graph, ValueId dot, const EpilogueFinder& epilogues,
                             const TargetInfo& target) {
  const Node& node = graph[dot];
  const op::Dot& how = *node.as<op::Dot>();
  if (!how.fallback || !target.has_gemm_schedule(node.dtype) || target.has_fastest_schedule(node.dtype)) return false;
  if (how.window && (how.window->groups != 1 || how.window->output_padding)) return false;
  if (is_broadcast(graph, node, node.operands[0]) || is_broadcast(graph, node, node.operands[1])) return false;
  const std::optional<Epilogue> epilogue = epilogues.find(dot);
  const ProductTimes times(graph, node, epilogue, target);
  return times.is_aligned() && times.generated() < (1 - kLeastGain) * times.called();
}

}  // namespace fusile
