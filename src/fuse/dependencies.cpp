#include "fuse/dependencies.h"

#include <algorithm>
#include <limits>
#include <queue>
#include <utility>

#include "support/error.h"

namespace fusile {
namespace {

/// How many edges one check for a cycle may follow.
constexpr int kSearchBudget = 2048;

}  // namespace

Dependencies::Dependencies(std::span<const int> priorities) {
  for (const int priority : priorities) steps_.push_back({priority});
}

void Dependencies::add(int before, int after) {
  if (before == after) return;
  steps_[before].after.insert(after);
  steps_[after].before.insert(before);
}

std::vector<int> Dependencies::sort() {
  std::priority_queue<std::pair<int, int>, std::vector<std::pair<int, int>>, std::greater<>> ready;
  std::vector<size_t> waiting(steps_.size());
  size_t remaining = 0;
  for (int step = 0; step < steps_.size(); ++step) {
    if (steps_[step].absorbed) continue;
    ++remaining;
    if (steps_[step].is_postponed) {
      int& priority = steps_[step].priority = std::numeric_limits<int>::max();
      for (const int next : steps_[step].after) priority = std::min(priority, steps_[next].priority);
      steps_[step].gate = priority;
    }
    waiting[step] = steps_[step].before.size();
    if (waiting[step] == 0) ready.emplace(steps_[step].priority, step);
  }
  std::vector<int> order;
  while (!ready.empty()) {
    const int step = ready.top().second;
    ready.pop();
    steps_[step].rank = static_cast<int>(order.size());
    order.push_back(step);
    for (const int next : steps_[step].after) {
      steps_[next].gate = std::max(steps_[next].gate, steps_[step].gate);
      if (--waiting[next] == 0) ready.emplace(steps_[next].priority, next);
    }
  }
  FUSILE_CHECK(order.size() == remaining, "the steps form a cycle");
  return order;
}

/// The steps ranked between `from` and `limit` that `from` reaches, in order; nothing if one of them reaches `limit`.
std::optional<std::vector<int>> Dependencies::reached(int from, int limit, std::set<int> Step::*edges) const {
  std::vector<int> found{from};
  std::set<int> seen;
  int budget = kSearchBudget;
  for (size_t i = 0; i < found.size(); ++i) {
    for (const int next : steps_[found[i]].*edges) {
      if (--budget < 0 || (next == limit && i > 0)) return {};
      const bool between = next != limit && is_before(next, limit) == is_before(from, limit);
      if (between && seen.insert(next).second) found.push_back(next);
    }
  }
  found.erase(found.begin());
  std::ranges::sort(found, {}, [&](int step) { return steps_[step].rank; });
  return found;
}

std::optional<Dependencies::Reordering> Dependencies::plan_merge(int left, int right) const {
  if (is_before(right, left)) std::swap(left, right);
  auto later = reached(left, right, &Step::after);
  auto earlier = later ? reached(right, left, &Step::before) : std::nullopt;
  if (!earlier) return {};
  return Reordering{std::move(*earlier), std::move(*later)};
}

void Dependencies::merge(int kept, int absorbed, const Reordering& reordering) {
  // The steps that move share out the ranks that they held: those that feed the pair take the lowest, those that
  // wait for it the highest. All other steps stay where they are.
  std::vector<int> moved = reordering.earlier;
  moved.insert(moved.end(), {kept, absorbed});
  moved.insert(moved.end(), reordering.later.begin(), reordering.later.end());
  std::vector<int> ranks;
  for (const int step : moved) ranks.push_back(steps_[step].rank);
  std::ranges::sort(ranks);
  for (size_t i = 0; i < moved.size(); ++i) steps_[moved[i]].rank = ranks[i];

  Step& gone = steps_[absorbed];
  gone.absorbed = true;
  steps_[kept].priority = std::max(steps_[kept].priority, gone.priority);
  steps_[kept].gate = std::max(steps_[kept].gate, gone.gate);
  for (const int before : std::exchange(gone.before, {})) {
    steps_[before].after.erase(absorbed);
    add(before, kept);
  }
  for (const int after : std::exchange(gone.after, {})) {
    steps_[after].before.erase(absorbed);
    add(kept, after);
  }
}

}  // namespace fusile
