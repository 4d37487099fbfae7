#include "runtime/arena.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace fusile {
namespace {

TEST(Arena, KeepsLiveTemporariesApartAndReusesTheRest) {
  std::mt19937 dice(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const std::vector<int64_t> sizes{37};
  ExecutionPlan plan;
  std::vector<StorageId> live;
  for (StorageId storage = 0; storage < 300; ++storage) {
    plan.storages.push_back({.source = ExecutionPlan::Memory::Source::Pooled,
                             .elements = Expr::size(0, {1, 99}, 8) * static_cast<int64_t>(dice() % 50),
                             .holder = {.dtype = DType::Int16}});
    plan.steps.push_back({ExecutionPlan::Launch{}, {storage}});
    live.insert(live.begin() + static_cast<ptrdiff_t>(dice() % (live.size() + 1)), storage);
    for (; live.size() > dice() % 4 + 4; live.pop_back()) plan.steps.back().frees.push_back(live.back());
  }

  const Arena arena = plan_arena(plan, sizes, 64);
  const auto end_of = [&](StorageId id) { return arena.offsets[id] + 2 * evaluate(plan.storages[id].elements, sizes); };
  std::set<StorageId> held;
  for (const ExecutionPlan::Step& step : plan.steps) {
    const StorageId added = step.allocates[0];
    EXPECT_EQ(arena.offsets[added] % 64, 0);
    EXPECT_LE(end_of(added), arena.bytes);
    for (const StorageId other : held)
      EXPECT_GE(std::max(arena.offsets[added], arena.offsets[other]), std::min(end_of(added), end_of(other)));
    held.insert(added);
    for (const StorageId freed : step.frees) held.erase(freed);
  }
  EXPECT_LT(arena.bytes, 12 * 50 * 37 * 2);
}

}  // namespace
}  // namespace fusile
