#include "fuse/dependencies.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace fusile {
namespace {

constexpr int kSteps = 24;
using Edges = std::vector<std::pair<int, int>>;

bool has_path(const Edges& edges, int from, int to, bool allow_direct) {
  return std::ranges::any_of(edges, [&](const auto& edge) {
    if (edge.first != from) return false;
    return edge.second == to ? allow_direct : has_path(edges, edge.second, to, true);
  });
}

TEST(Dependencies, MergesAreRefusedExactlyWhenTheyWouldMakeACycle) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<int> alive(kSteps);
    std::iota(alive.begin(), alive.end(), 0);
    std::ranges::shuffle(alive, random);
    Dependencies dependencies(alive);
    Edges edges;
    for (int count = 0; count < 30; ++count) {
      const auto [before, after] = std::minmax<int>({int(random() % kSteps), int(random() % kSteps)});
      if (before != after) edges.emplace_back(before, after);
      dependencies.add(before, after);
    }
    dependencies.sort();

    for (int attempt = 0; attempt < 20; ++attempt) {
      std::ranges::shuffle(alive, random);
      const int kept = alive.front();
      const int absorbed = alive.back();
      const auto reordering = dependencies.plan_merge(kept, absorbed);
      ASSERT_EQ(!reordering, has_path(edges, kept, absorbed, false) || has_path(edges, absorbed, kept, false));
      if (!reordering) continue;
      dependencies.merge(kept, absorbed, *reordering);
      alive.pop_back();
      for (auto& [before, after] : edges) {
        before = before == absorbed ? kept : before;
        after = after == absorbed ? kept : after;
      }
      std::erase(edges, std::pair(kept, kept));
      for (const auto& [before, after] : edges) ASSERT_TRUE(dependencies.is_before(before, after));
    }
  }
}

}  // namespace
}  // namespace fusile
