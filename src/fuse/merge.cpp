// The softmax of x [16, 64] has three roots: its maxima m, its sums s and its result y. Each is a step at first, and
// they take turns in order. s absorbs m: both read x, and have 1024 points in 16 rows. Then y absorbs that group. Now
// no other step reads m or s, so they are never stored, and x is loaded once. Had a library call read m and fed y, the
// second merge would close a cycle, and be refused.

#include "fuse/merge.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <unordered_map>

#include "fuse/cost.h"
#include "fuse/materialize.h"
#include "graph/growth.h"
#include "graph/prologues.h"
#include "kernel/patterns/attention.h"
#include "kernel/patterns/gemv.h"
#include "support/error.h"
#include "support/hash.h"

namespace fusile {
namespace {

/// How many of the earlier readers of one tensor are tried as siblings.
constexpr int kSiblingWindow = 4;

/// Every merge analyses the whole group, so growing one a root at a time is quadratic. Groups of more roots than this
/// wait for a second round, and then merge with each other.
constexpr size_t kLargeGroup = 32;

/// Siblings merge if that saves this much of the bytes of one of their tensors.
constexpr double kLeastSharing = 0.2;
constexpr double kLaunchesOfLongKernel = 16;
/// Sharing a factor is not worth holding a second temporary of so many bytes.
constexpr int64_t kLargeTemporary = int64_t{8} << 20;

/// What is known about a group, wherever in the graph it occurs.
struct GroupCost {
  std::shared_ptr<Source> source;
  double seconds = 0;
  double bytes = 0;
  int code_size = 0;
  /// The points of the whole domain, and of its kept axes.
  Expr points = 1;
  Expr rows = 1;
};

struct Candidate {
  FusedStep step;
  GroupCost cost;
};

/// Whether the group's indices could be analysed and compiled in bounded time.
bool has_small_indices(const Graph& group) {
  std::vector<int> growth;
  for (const Node& node : group.nodes) {
    int before = 1;
    for (const ValueId operand : node.operands) before = std::max(before, growth[operand]);
    growth.push_back(before * index_growth(node));
    if (growth.back() > kMaxIndexGrowth) return false;
  }
  return true;
}

int divisions_in(const Expr& index) {
  int count = index.kind() == Expr::Kind::FloorDiv || index.kind() == Expr::Kind::Mod ? 1 : 0;
  for (const Expr& operand : index.operands()) count += operand.mentions(Role::Axis) ? divisions_in(operand) : 0;
  return count;
}

/// About how much code the body makes. A vector's lanes are divided one by one.
int code_size(const Body& body) {
  constexpr int kTermsPerDivision = 8;
  auto size = static_cast<int>(body.terms.size());
  for (const Term& term : body.terms) {
    if (const auto* load = term.as<term::Load>()) size += kTermsPerDivision * divisions_in(load->offset);
  }
  return size;
}

/// A root is computed again for each index and each piece of a Cat that it is read through, so a chain of merges can
/// multiply the code.
bool multiplies_code(const GroupCost& merged, const GroupCost& left, const GroupCost& right) {
  constexpr int kGlue = 16;
  return merged.code_size > std::max(kMaxGroupNodes, left.code_size + right.code_size + kGlue);
}

RefusedFusion explain(const Origin& first, const Origin& second, const Refusal& refusal) {
  return {text(first.name, " and ", second.name, ": ", refusal.reason), {first.number, second.number}};
}

class Merger {
 public:
  Merger(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots,
         std::span<const ValueId> fences, const Targets& targets, FusionPolicy& policy)
      : graph_(graph),
        assignment_(assignment),
        fences_(fences),
        targets_(targets),
        policy_(policy),
        extractor_(graph, assignment, roots),
        steps_(find_steps(graph, assignment, roots)),
        step_of_(graph.size(), -1),
        readers_(graph.size()),
        had_turn_(steps_.values.size()) {
    for (int step = 0; step < steps_.values.size(); ++step) {
      step_of_[steps_.values[step]] = step;
      for (const ValueId loaded : steps_.loads[step]) readers_[loaded].push_back(steps_.values[step]);
    }
    for (const ValueId value : steps_.values) {
      auto alone = graph[value].is<op::Call>() ? Candidate{{{value}}} : consider({value});
      if (const auto* refusal = std::get_if<Refusal>(&alone))
        FUSILE_FAIL(describe(graph[value]), ": ", refusal->reason);
      current_.push_back(std::get<Candidate>(std::move(alone)));
    }
  }

  Fusion run() && {
    std::vector<int> unfinished;
    for (const int step : steps_.dependencies.sort()) {
      if (!take_turn(step, kLargeGroup)) unfinished.push_back(step);
    }
    for (const int step : unfinished) take_turn(step, graph_.size());
    Fusion fusion{{}, {refusals_.begin(), refusals_.end()}};
    std::vector<int> positions(current_.size());
    for (const int step : steps_.dependencies.sort()) {
      positions[step] = static_cast<int>(fusion.steps.size());
      current_[step].step.segment = segment_of(step);
      FusedStep& fused = fusion.steps.emplace_back(std::move(current_[step].step));
      fused.seconds = current_[step].cost.seconds;
      for (const int before : steps_.dependencies.predecessors(step)) fused.predecessors.push_back(positions[before]);
      if (fused.source != nullptr && !fused.source->pattern) fused.source->pattern = pattern_of(fused.source->body);
    }
    return fusion;
  }

 private:
  bool is_kernel(int step) const { return current_[step].step.source != nullptr; }

  bool are_dependent(int step, int other) const {
    return steps_.dependencies.predecessors(step).contains(other) ||
           steps_.dependencies.predecessors(other).contains(step);
  }

  const std::vector<ValueId>& loads_of(ValueId root) const {
    return steps_.loads[std::ranges::lower_bound(steps_.values, root) - steps_.values.begin()];
  }

  size_t segment_of(int step) const {
    return std::ranges::upper_bound(fences_, assignment_.position_of(graph_, steps_.values[step])) - fences_.begin();
  }

  /// The step absorbs what it can, but for groups of more than `most_roots`. Returns false if it passed one over.
  bool take_turn(int step, size_t most_roots) {
    if (!is_kernel(step)) return true;
    std::vector<RefusedFusion> reasons;
    bool is_finished = true;
    const auto absorb = [&](int other) {
      if (current_[other].step.values.size() > most_roots) {
        is_finished = false;
        return false;
      }
      const std::optional<Refusal> refusal = try_merge(step, other);
      if (refusal) reasons.push_back(explain(origin_of(other), origin_of(step), *refusal));
      return !refusal;
    };
    // A merge can make a refused one legal, so it starts over after each.
    while (std::ranges::any_of(partners(step), absorb)) reasons.clear();
    if (is_finished) refusals_.insert(reasons.begin(), reasons.end());
    had_turn_[step] = true;
    return is_finished;
  }

  Origin origin_of(int step) const { return assignment_.origin_of(graph_, current_[step].step.values.back()); }

  /// The kernels that `step` shares a tensor with, those that share the most bytes first.
  std::vector<int> partners(int step) const {
    std::map<int, int64_t> shared;
    for (const ValueId member : current_[step].step.values) {
      for (const ValueId loaded : loads_of(member)) {
        const int64_t bytes = graph_[loaded].hinted_bytes();
        // A kernel has room for few products, and an epilogue is worth most to its own.
        if (step_of_[loaded] >= 0) shared[step_of_[loaded]] += (packs_factors(graph_[loaded]) ? 3 : 2) * bytes;
        const std::vector<ValueId>& readers = readers_[loaded];
        const auto position = std::ranges::lower_bound(readers, member);
        const auto first = position - std::min<ptrdiff_t>(position - readers.begin(), kSiblingWindow);
        const auto last = position + std::min<ptrdiff_t>(readers.end() - position, kSiblingWindow);
        for (const ValueId sibling : std::span(first, last)) {
          if (had_turn_[step_of_[sibling]]) shared[step_of_[sibling]] += bytes;
        }
      }
    }
    // What overwrites a tensor may not read it, as when a gradient is used and then zeroed.
    if (const std::set<int>& before = steps_.dependencies.predecessors(step); before.size() <= kSiblingWindow) {
      for (const int other : before) {
        if (is_kernel(other)) shared.try_emplace(other, 0);
      }
    }
    shared.erase(step);
    std::vector<int> result;
    for (const auto& [other, bytes] : shared) result.push_back(other);
    std::ranges::stable_sort(result, std::greater(), [&](int other) { return shared.at(other); });
    return result;
  }

  /// A value is stored if the layouts require it or a root outside the group reads it. Nothing else counts.
  std::variant<Candidate, Refusal> consider(std::vector<ValueId> members) {
    std::vector<ValueId> stored;
    for (const ValueId member : members) {
      const auto is_outside = [&](ValueId reader) { return !std::ranges::binary_search(members, reader); };
      if (assignment_.materialization[member] == Materialization::Required ||
          std::ranges::any_of(readers_[member], is_outside)) {
        stored.push_back(member);
      }
    }
    auto extracted = extractor_.extract(members, stored);
    if (auto* refusal = std::get_if<Refusal>(&extracted)) return std::move(*refusal);
    Extract& extract = std::get<Extract>(extracted);
    if (members.size() > 1 && !has_small_indices(extract.group.graph)) return Refusal{"the kernel would be too large"};

    const auto [known, is_new] = costs_.try_emplace(to_text(extract.group));
    if (is_new) known->second = assess(std::move(extract.group));
    if (const auto* refusal = std::get_if<Refusal>(&known->second)) return *refusal;
    GroupCost cost = std::get<GroupCost>(known->second);
    for (Expr* count : {&cost.points, &cost.rows}) *count = substitute(*count, Role::Size, extract.sizes);
    return Candidate{{std::move(members), cost.source, std::move(extract.buffers), std::move(extract.sizes)}, cost};
  }

  std::variant<GroupCost, Refusal> assess(Group group) const {
    auto analysed = analyse(group, targets_(group.graph[group.outputs[0].value].device)->shared_info());
    if (auto* refusal = std::get_if<Refusal>(&analysed)) return std::move(*refusal);
    Body& body = std::get<Body>(analysed);
    GroupCost cost{.seconds = estimate_seconds(body), .bytes = distinct_bytes(body), .code_size = code_size(body)};
    for (const Body::Axis& axis : body.axes) {
      cost.points *= axis.extent;
      cost.rows *= axis.reduced ? 1 : axis.extent;
    }
    cost.source = std::make_shared<Source>(Source{std::move(group), std::move(body)});
    return cost;
  }

  /// Such kernels are better left as they are, for a bundle in which look-alikes share their code. Nor should a
  /// reduction gather large strangers, such as the masks of all dropouts, which their own users can make. Long kernels
  /// and tiled products that merely run side by side keep more memory in use, and have fewer registers each.
  bool only_saves_a_launch(int step, int other, const GroupCost& merged) const {
    const Body& body = merged.source->body;
    if (are_dependent(step, other)) return false;
    if (has_dot(body) && !body.target->has_panels() && find_gemm(body)) return true;
    const auto takes = [&](int part, double launches) {
      return current_[part].cost.seconds > launches * body.target->launch_seconds;
    };
    const auto is_large_and_pointwise = [&](int part) {
      return current_[part].cost.source->body.is_pointwise() && takes(part, 2);
    };
    const bool are_long_reductions =
        !has_dot(body) && takes(step, kLaunchesOfLongKernel) && takes(other, kLaunchesOfLongKernel);
    if (!(body.is_pointwise() || is_large_and_pointwise(step) || is_large_and_pointwise(other) || are_long_reductions))
      return false;
    const double saved = current_[step].cost.bytes + current_[other].cost.bytes - merged.bytes;
    return saved < kLeastSharing * merged.bytes / static_cast<double>(body.buffers.size());
  }

  /// Why a legal merge is not worth making, if it is not.
  std::optional<Refusal> weigh(int step, int other, const GroupCost& merged) {
    const GroupCost& ours = current_[step].cost;
    const GroupCost& theirs = current_[other].cost;
    const char* objection = merged.seconds >= ours.seconds + theirs.seconds ? "one kernel would be no faster"
                            : only_saves_a_launch(step, other, merged)      ? "they share too little memory"
                                                                            : nullptr;
    const auto identify = [&]() -> FusionPolicy::Identity {
      const std::array parts{to_text(ours.source->body), to_text(theirs.source->body)};
      return {fingerprint(text("merge ", std::ranges::min(parts), std::ranges::max(parts), merged.source->body)),
              text(origin_of(other).name, " and ", origin_of(step).name, " over ", merged.points, " points")};
    };
    const double impact = std::min(ours.seconds, theirs.seconds);
    if (policy_.should_fuse(FusionPolicy::Kind::Merge, objection == nullptr, impact, identify)) return {};
    return Refusal{objection != nullptr ? objection : "they were timed, and are faster apart"};
  }

  bool computes_a_factor(std::span<const ValueId> members) const {
    const auto is_member = [&](ValueId value) { return std::ranges::binary_search(members, value); };
    return std::ranges::any_of(members, [&](ValueId member) {
      return packs_factors(graph_[member]) && std::ranges::any_of(loads_of(member), is_member);
    });
  }

  /// The large values, other than inputs, that the step loads, or stores for another kernel.
  std::vector<ValueId> large_temporaries(int step) const {
    std::vector<ValueId> values;
    const auto is_outside = [&](ValueId value) { return step_of_[value] != step; };
    for (const ValueId member : current_[step].step.values) {
      if (std::ranges::any_of(readers_[member], is_outside)) values.push_back(member);
      std::ranges::copy_if(loads_of(member), std::back_inserter(values), is_outside);
    }
    std::erase_if(values, [&](ValueId value) {
      return graph_[value].is<op::Input>() || graph_[value].hinted_bytes() < kLargeTemporary;
    });
    return values;
  }

  /// Whether two independent products use large temporaries that the program never holds at once, as two chunks do.
  bool take_turns_in_memory(int step, int other) const {
    const auto multiplies = [&](int part) {
      const Body& body = current_[part].cost.source->body;
      return has_dot(body) && body.nested_axes() == 0;
    };
    if (!multiplies(step) || !multiplies(other) || are_dependent(step, other)) return false;
    const auto ends_before = [&](ValueId early, ValueId late) {
      return std::ranges::all_of(readers_[early], [&](ValueId reader) {
        return assignment_.position_of(graph_, reader) < assignment_.position_of(graph_, late);
      });
    };
    const std::vector<ValueId> theirs = large_temporaries(other);
    return std::ranges::any_of(large_temporaries(step), [&](ValueId own) {
      return std::ranges::any_of(theirs,
                                 [&](ValueId each) { return ends_before(own, each) || ends_before(each, own); });
    });
  }

  std::optional<Refusal> try_merge(int step, int other) {
    const GroupCost& ours = current_[step].cost;
    const GroupCost& theirs = current_[other].cost;
    const bool both_attend = ours.source->body.nested_axes() != 0 && theirs.source->body.nested_axes() != 0;
    if (!both_attend && ours.points != theirs.points && ours.points != theirs.rows && ours.rows != theirs.points) {
      return Refusal{"their sizes differ"};
    }
    if (segment_of(step) != segment_of(other) || take_turns_in_memory(step, other))
      return Refusal{"one kernel would keep too much memory in use"};
    if (steps_.dependencies.straddle_a_wait(step, other))
      return Refusal{"one can run while the other waits for a collective"};
    const auto reordering = steps_.dependencies.plan_merge(step, other);
    if (!reordering) return Refusal{"another step must run between them"};

    std::vector<ValueId> members;
    std::ranges::merge(current_[step].step.values, current_[other].step.values, std::back_inserter(members));
    if (computes_a_factor(members)) return Refusal{"a matrix product reads its factors from memory"};
    auto merged = consider(std::move(members));
    if (auto* refusal = std::get_if<Refusal>(&merged)) return std::move(*refusal);
    Candidate& candidate = std::get<Candidate>(merged);
    const Body& body = candidate.cost.source->body;
    const std::optional<Gemm> gemm = find_gemm(body);
    if (gemm && gemm->starves_cores()) return Refusal{"the product's totals are too few to keep the cores busy"};
    if (has_dot(body) && !gemm && !find_gemv(body) && !find_attention(body))
      return Refusal{
          "a matrix product takes in only elementwise work on its results, and totals that spare storing them"};
    if (multiplies_code(candidate.cost, ours, theirs)) return Refusal{"the kernel would be too large"};
    if (auto refusal = weigh(step, other, candidate.cost)) return refusal;

    steps_.dependencies.merge(step, other, *reordering);
    for (const ValueId member : current_[other].step.values) step_of_[member] = step;
    current_[step] = std::move(candidate);
    current_[other] = {};
    return {};
  }

  const Graph& graph_;
  const BufferAssignment& assignment_;
  std::span<const ValueId> fences_;
  const Targets& targets_;
  FusionPolicy& policy_;
  Extractor extractor_;
  Steps steps_;
  std::vector<Candidate> current_;  ///< by step; empty once absorbed
  std::vector<int> step_of_;        ///< by root
  /// By value: the roots whose kernels load it, in graph order.
  std::vector<std::vector<ValueId>> readers_;
  std::vector<bool> had_turn_;
  std::unordered_map<std::string, std::variant<GroupCost, Refusal>> costs_;
  std::set<RefusedFusion> refusals_;
};

}  // namespace

Fusion merge_roots(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots,
                   std::span<const ValueId> fences, const Targets& targets, FusionPolicy& policy) {
  return Merger(graph, assignment, roots, fences, targets, policy).run();
}

}  // namespace fusile
