// Nodes are visited from the last to the first, so each knows every index at which it would be computed. In
//
//     e = exp(x)        x: [64, 300]
//     s = sum(e, 1)     a root, as every reduction is
//     y = e / s         a root, as it is an output
//
// `e` has two evaluations, in the loops of `s` and of `y`. Recomputing it costs 64 * 300 more exponentials. As a root
// it is read element for element, so it costs only its loads, and merging may later put all three into one kernel.

#include "fuse/materialize.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "fuse/epilogue_bounds.h"
#include "fuse/windowed_uses.h"
#include "graph/growth.h"
#include "graph/prologues.h"
#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

/// Computing a value at more different indices than this would multiply through diamonds of views.
constexpr size_t kMaxEvaluations = 12;
/// In the windows of stencils, whose tiles share them. Max pooling has two: for the maxima, and for their positions.
constexpr size_t kMaxEvaluationsInWindows = 2 * kMaxEvaluations;
/// A value that does not vary along the innermost loop is computed once for at most this many elements.
constexpr double kMaxSharing = 16;
/// Work that is repeated inside a memory-bound kernel is mostly hidden. This much of it shows.
constexpr double kExposedWork = 0.5;
/// A stored value must still be loaded at every use. That costs as much as loading a narrower one and widening it.
constexpr double kReloadWork = 2;

/// Loads that are consecutive along a shorter dimension than this are not far apart along another.
constexpr int64_t kLongDimension = 16;
constexpr double kManyElements = 1 << 16;
constexpr double kLargeMask = 1 << 20;
constexpr double kHugeBias = 1 << 26;
constexpr double kWorkOfMask = 16;

/// What it takes to compute one element of a value, counting the operands that nothing else uses.
struct Upstream {
  double work = 0;
  double bytes = 0;
  /// The long dimensions along which one or another of the loads is consecutive, a bit for each.
  uint64_t inner_dims = 0;
  /// It is made of constants alone, as the tests of a shift's count are. Kernels fold that, unless it is stored.
  bool is_constant = false;
};

/// What a value's users ask of it, in elements.
struct Demand {
  double elements;
  double computed = 0;  ///< if it is not stored
  double read = 0;      ///< if it is
  /// Its users read it element for element, so it could share a kernel with one of them.
  bool merges_back = true;
  /// A reduction cannot tile, but for a single pass as a stencil. So it would gather one of two operands that disagree
  /// about their layout.
  bool gathers = false;

  bool repeats() const { return computed > elements || gathers; }

  double seconds_to_recompute(const Upstream& upstream, int element_bytes, const TargetInfo& machine) const {
    const double work = kExposedWork * (computed - elements) * std::max(0.0, upstream.work - kReloadWork);
    const double gathered = gathers ? elements * element_bytes * machine.uncoalesced_penalty : 0;
    return work / machine.additions_per_second +
           ((read - elements) * upstream.bytes + gathered) / machine.bytes_per_second;
  }

  double seconds_to_store(int element_bytes, const TargetInfo& machine) const {
    if (merges_back) return read * element_bytes / machine.bytes_per_second;
    return machine.launch_seconds + (elements + read) * element_bytes / machine.bytes_per_second;
  }
};

double count_of(const Shape& sizes) { return static_cast<double>(element_count(sizes).hint()); }

class RootChooser {
 public:
  RootChooser(const Graph& graph, const BufferAssignment& assignment, const Targets& targets, FusionPolicy& policy)
      : graph_(graph),
        assignment_(assignment),
        targets_(targets),
        policy_(policy),
        evaluations_(graph.size()),
        size_(graph.size()) {}

  /// From the last node to the first, so that each one knows everywhere that it would be computed.
  std::vector<bool> run() {
    measure_upstream();
    std::vector<bool> roots(graph_.size());
    for (ValueId value = graph_.size() - 1; value >= 0; --value) {
      std::vector<Evaluation> evaluations = std::move(evaluations_[value]);
      const Materialization materialization = assignment_.materialization[value];
      if (materialization == Materialization::Given ||
          (evaluations.empty() && materialization != Materialization::Required))
        continue;
      roots[value] = materialization != Materialization::Optional || should_store(value, evaluations);
      if (roots[value]) evaluations = {{value, index_variables(Role::Dim, loop_sizes(value))}};
      for (const Evaluation& evaluation : evaluations) propagate(value, evaluation);
    }
    return roots;
  }

 private:
  Shape loop_sizes(ValueId root) const {
    if (graph_[root].is<op::Attention>()) return score_sizes(graph_, graph_[root]);
    return graph_[graph_[root].is<op::Reduce>() ? graph_[root].operands[0] : root].sizes;
  }

  /// Positions count too when they are cast, as all draws of one shape share theirs.
  bool is_free(const Node& node) const {
    return node.is<op::View>() || node.is<op::Constant>() || node.is<op::Iota>() ||
           (node.applies(ScalarOp::Cast) && graph_[node.operands[0]].is<op::Iota>());
  }

  uint64_t inner_dim_of(ValueId value) const {
    const Place& place = assignment_.places[value];
    for (size_t dim = 0; dim < place.sizes.size(); ++dim) {
      if (place.layout.strides[dim] == 1 && place.sizes[dim].hint() >= kLongDimension) return uint64_t{1} << dim;
    }
    return 0;
  }

  /// Some dimensions of the node's operand, as its own.
  static uint64_t through(const Node& node, uint64_t dims) {
    const auto* view = node.as<op::View>();
    if (view == nullptr) return node.is<op::Apply>() ? dims : 0;
    uint64_t own = 0;
    for (size_t dim = 0; dim < view->map.size(); ++dim) {
      const Expr& entry = view->map[dim];
      if ((dims >> dim & 1) != 0 && entry.kind() == Expr::Kind::Variable && entry.role() == Role::Dim)
        own |= uint64_t{1} << entry.id();
    }
    return own;
  }

  void measure_upstream() {
    std::vector<int> users(graph_.size());
    for (const Node& node : graph_.nodes) {
      for (auto operand = node.operands.begin(); operand != node.operands.end(); ++operand) {
        // x * x is one use.
        users[*operand] += operand == node.operands.begin() || *operand != operand[-1] ? 1 : 0;
      }
    }
    for (const Node& node : graph_.nodes) {
      const auto* apply = node.as<op::Apply>();
      Upstream own{apply != nullptr ? static_cast<double>(info(apply->op).work) : 0};
      const auto is_constant = [&](ValueId operand) { return upstream_[operand].is_constant; };
      own.is_constant = node.is<op::Constant>() ||
                        ((apply != nullptr || node.is<op::View>()) && std::ranges::all_of(node.operands, is_constant));
      ValueId previous = -1;
      for (const ValueId operand : node.operands) {
        if (std::exchange(previous, operand) == operand) continue;
        const Node& source = graph_[operand];
        const bool is_loaded = assignment_.materialization[operand] != Materialization::Optional ||
                               accumulates(source) || (users[operand] > 1 && !is_free(source));
        const Upstream part =
            is_loaded ? Upstream{1, static_cast<double>(byte_size(source.dtype))} : upstream_[operand];
        // A broadcast operand is computed apart if that pays, and its bytes come from the cache.
        const double share = std::min(1.0, count_of(source.sizes) / std::max(count_of(node.sizes), 1.0));
        own.work += part.work * (node.is<op::Cat>() ? 1 : share);
        own.bytes += part.bytes * share;
        if (share == 1) own.inner_dims |= through(node, is_loaded ? inner_dim_of(operand) : part.inner_dims);
      }
      upstream_.push_back(own);
    }
  }

  void propagate(ValueId value, const Evaluation& evaluation) {
    const Node& node = graph_[value];
    ++size_[evaluation.root];
    for (int k = 0; k < node.operands.size(); ++k) {
      const ValueId operand = node.operands[k];
      if (assignment_.materialization[operand] == Materialization::Given) continue;
      // For attention's factors this index is a stand-in. Buffer assignment has settled what is stored of them.
      Evaluation next{evaluation.root, operand_index(graph_, node, k, evaluation.index), evaluation.guards};
      next.growth = evaluation.growth * index_growth(node);
      if (node.is<op::Cat>()) next.guards = mix(mix(next.guards, value), k);
      if (const auto* gather = node.as<op::Gather>(); gather != nullptr && k == 0) {
        for (const int dim : gather->dims)
          next.index[dim] = Expr::variable(Role::Data, value, graph_[operand].sizes[dim]);
      }
      std::vector<Evaluation>& known = evaluations_[operand];
      // Past the limit a value is stored whatever else is learnt, so there is no need to look for repeats.
      if (known.size() > kMaxEvaluationsInWindows || std::ranges::find(known, next) == known.end())
        known.push_back(std::move(next));
    }
  }

  /// How many elements are computed, and how many of those are distinct.
  std::pair<double, double> volume(const Evaluation& evaluation) const {
    const Shape sizes = loop_sizes(evaluation.root);
    std::vector<bool> varies(sizes.size());
    for (const Expr& entry : evaluation.index) {
      for (const Expr& variable : variables(entry)) {
        if (variable.role() == Role::Dim) varies[variable.id()] = true;
        if (variable.role() == Role::Data) std::fill(varies.begin(), varies.end(), true);
      }
    }
    double distinct = 1;
    for (size_t dim = 0; dim < sizes.size(); ++dim)
      distinct *= varies[dim] ? static_cast<double>(sizes[dim].hint()) : 1;
    double sharing = 1;
    const Shape& strides = assignment_.places[evaluation.root].layout.strides;
    const std::vector<int> order =
        stride_order(graph_[evaluation.root].is<op::Updates>() ? contiguous_strides(sizes) : strides);
    for (auto dim = order.rbegin(); dim != order.rend() && !varies[*dim]; ++dim)
      sharing *= static_cast<double>(sizes[*dim].hint());
    return {std::max(distinct, count_of(sizes) / std::clamp(sharing, 1.0, kMaxSharing)), distinct};
  }

  /// Attention's memory stays linear in the length only if nothing is stored for each pair of a query and a key. And it
  /// can prove that it may skip keys only from conditions that it sees.
  bool is_mask(ValueId value, const std::vector<Evaluation>& evaluations) const {
    const Node& node = graph_[value];
    const double elements = count_of(node.sizes);
    const auto is_constant = [&](int position) { return upstream_[node.operands[position]].is_constant; };
    const bool is_cheap = upstream_[value].work <= kWorkOfMask;
    const bool is_condition =
        is_cheap && node.is<op::Apply>() &&
        (!is_float(node.dtype) || (node.applies(ScalarOp::Select) && is_constant(1) && is_constant(2)));
    // A costly bias that layers and heads share is stored, as eager stores it, while that takes little memory.
    const auto keeps_it = [&](const Evaluation& use) {
      const Node& root = graph_[use.root];
      if (root.is<op::Updates>())
        return is_unstored_scores(graph_, root.operands[0]) && (is_cheap || elements >= kHugeBias) &&
               (!is_float(node.dtype) || elements >= kLargeMask);
      const bool is_large = elements >= (is_cheap ? kLargeMask : kHugeBias) && elements > count_of(root.sizes);
      return root.is<op::Attention>() && (is_condition || is_large);
    };
    // Views in a diamond double the evaluations in one kernel, whereas each layer adds only one.
    const bool is_once_each = std::ranges::adjacent_find(evaluations, {}, &Evaluation::root) == evaluations.end();
    return (is_once_each || evaluations.size() <= kMaxEvaluations) && std::ranges::all_of(evaluations, keeps_it);
  }

  WindowedUses windows_of(ValueId value, const std::vector<Evaluation>& evaluations) const {
    return {graph_, value, evaluations, targets_};
  }

  bool serves_epilogue(ValueId value, const std::vector<Evaluation>& evaluations) const {
    std::vector<ValueId> roots;
    for (const Evaluation& use : evaluations) roots.push_back(use.root);
    return epilogues_.is_stored_for(value, roots) && streamed_[value] < 0;
  }

  /// The answer, where there is no choice.
  std::optional<bool> must_store(ValueId value, const std::vector<Evaluation>& evaluations) const {
    const Node& node = graph_[value];
    const auto is_dots_product = [&](const Evaluation& use) {
      const Node& root = graph_[use.root];
      return root.is<op::Reduce>() && root.as<op::Reduce>()->is_dot && root.operands[0] == value;
    };
    // The next view may multiply the growth once more.
    const auto has_large_index = [](const Evaluation& use) { return use.growth > kMaxIndexGrowth / 4; };
    const auto fills_its_kernel = [&](const Evaluation& use) { return size_[use.root] >= kMaxGroupNodes; };
    if (is_unstored_scores(graph_, value)) return false;
    if (accumulates(node)) return true;
    if (is_free(node) || std::ranges::any_of(evaluations, is_dots_product)) return false;
    if (std::ranges::any_of(evaluations, has_large_index)) return true;
    if (widens(graph_, node)) return false;
    const WindowedUses windows = windows_of(value, evaluations);
    if (epilogues_.ends_one(value) || serves_epilogue(value, evaluations) || windows.want_it_stored()) return true;
    if (std::ranges::any_of(evaluations, fills_its_kernel)) return true;
    if (evaluations.size() <= kMaxEvaluationsInWindows && windows.are_padded_by_it()) return false;
    if (upstream_[value].is_constant || is_mask(value, evaluations)) return false;
    if (evaluations.size() > kMaxEvaluationsInWindows) return true;
    if (evaluations.size() > kMaxEvaluations && !windows.share_all()) return true;
    return streamed_[value] >= 0 ? std::optional(false) : std::nullopt;
  }

  Demand demand_for(ValueId value, const std::vector<Evaluation>& evaluations) const {
    Demand demand{.elements = count_of(graph_[value].sizes)};
    bool is_reduced = false;
    const WindowedUses windows = windows_of(value, evaluations);
    // By root: what its window computes and reads, which a tile shares among its points.
    std::map<ValueId, std::pair<double, double>> shared;
    for (const Evaluation& use : evaluations) {
      const auto [all, distinct] = volume(use);
      if (windows.share(use)) {
        shared[use.root].first += all;
        shared[use.root].second += distinct;
      } else {
        demand.computed += all;
        demand.read += std::min(distinct, demand.elements);
      }
      demand.merges_back &= distinct == demand.elements && count_of(loop_sizes(use.root)) == demand.elements;
      is_reduced |= graph_[use.root].is<op::Reduce>();
    }
    for (const auto& [root, window] : shared) {
      demand.computed += std::min(window.first, kRepeatsInTile * demand.elements);
      demand.read += std::min(window.second, demand.elements);
    }
    demand.gathers = is_reduced && std::popcount(upstream_[value].inner_dims) > 1 && demand.elements >= kManyElements &&
                     !(evaluations.size() == 1 && windows.have_stencils());
    return demand;
  }

  bool should_store(ValueId value, const std::vector<Evaluation>& evaluations) const {
    if (const std::optional<bool> forced = must_store(value, evaluations)) return *forced;
    const Demand demand = demand_for(value, evaluations);
    if (!demand.repeats() && (!policy_.keeps_record() || demand.elements <= 1)) return false;

    const std::shared_ptr<const Target> target = targets_(graph_[value].device);
    const int bytes = byte_size(graph_[value].dtype);
    const double recomputing = demand.seconds_to_recompute(upstream_[value], bytes, target->info());
    const double storing = demand.seconds_to_store(bytes, target->info());
    // Storing what is computed once spares nothing that the model knows of, so it is the last thing to try.
    const double impact = demand.repeats() ? std::max(storing, recomputing) : storing / 10;
    return !policy_.should_fuse(FusionPolicy::Kind::Value, !demand.repeats() || recomputing <= storing, impact,
                                [&] { return identify(value, evaluations); });
  }

  /// The value's last few operations. Equal layers of a model agree in those, though not in all that came before.
  std::string ancestry(ValueId value, int depth) const {
    constexpr size_t kMaxOperands = 3;
    const Node& node = graph_[value];
    if (assignment_.materialization[value] == Materialization::Given) {
      return text(node.dtype, join(node.sizes), ';', join(assignment_.places[value].layout.strides));
    }
    std::string result = describe(node);
    for (size_t k = 0; depth > 0 && k < std::min(node.operands.size(), kMaxOperands); ++k) {
      result += text('(', ancestry(node.operands[k], depth - 1), ')');
    }
    return result;
  }

  FusionPolicy::Identity identify(ValueId value, const std::vector<Evaluation>& evaluations) const {
    constexpr int kDepth = 3;
    std::string identity = text("value ", ancestry(value, kDepth));
    for (const Evaluation& use : evaluations) identity += text(" at ", join(use.index));
    const Node& node = graph_[value];
    return {fingerprint(identity), text(describe(node), " in ", assignment_.origin_of(graph_, value).name)};
  }

  const Graph& graph_;
  const BufferAssignment& assignment_;
  const Targets& targets_;
  FusionPolicy& policy_;
  const std::vector<ValueId> streamed_ = find_streamed(graph_);
  std::vector<Upstream> upstream_;
  const EpilogueBounds epilogues_{graph_};
  std::vector<std::vector<Evaluation>> evaluations_;
  /// By root: how many evaluations its kernel makes.
  std::vector<int> size_;
};

}  // namespace

std::vector<bool> choose_materialized(const Graph& graph, const BufferAssignment& assignment, const Targets& targets,
                                      FusionPolicy& policy) {
  return RootChooser(graph, assignment, targets, policy).run();
}

}  // namespace fusile
