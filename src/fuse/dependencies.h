#pragma once

#include <optional>
#include <set>
#include <span>
#include <vector>

namespace fusile {

/// Which steps must run before which. It keeps a topological order while steps are merged, so that a check for cycles
/// only looks at the steps between two candidates.
class Dependencies {
 public:
  /// Among steps that are ready, the one with the lowest priority goes first.
  explicit Dependencies(std::span<const int> priorities);

  /// All edges are added before the first merge.
  void add(int before, int after);
  /// The step is to run only just before the first that needs it.
  void postpone(int step) { steps_[step].is_postponed = true; }
  const std::set<int>& predecessors(int step) const { return steps_[step].before; }

  /// The steps that remain, in an order that respects every edge.
  std::vector<int> sort();
  bool is_before(int left, int right) const { return steps_[left].rank < steps_[right].rank; }

  /// Whether one of the two follows a postponed step, before which the other would have run.
  bool straddle_a_wait(int left, int right) const {
    const auto precedes = [&](int early, int late) {
      return steps_[early].gate < steps_[late].gate && steps_[early].priority < steps_[late].gate;
    };
    return precedes(left, right) || precedes(right, left);
  }

  /// The steps that must change sides for two others to become neighbours.
  struct Reordering {
    std::vector<int> earlier;
    std::vector<int> later;
  };
  /// Nothing if another step lies on a path between the two, or if they are too far apart to tell quickly.
  /// `sort` must have been called.
  std::optional<Reordering> plan_merge(int left, int right) const;
  /// `kept` takes over the edges of `absorbed`.
  void merge(int kept, int absorbed, const Reordering& reordering);

 private:
  struct Step {
    int priority;
    int rank = 0;
    bool absorbed = false;
    bool is_postponed = false;
    int gate = -1;  ///< the highest priority among the postponed steps that it follows
    std::set<int> before = {};
    std::set<int> after = {};
  };
  std::optional<std::vector<int>> reached(int from, int limit, std::set<int> Step::*edges) const;

  std::vector<Step> steps_;
};

}  // namespace fusile
