#include "runtime/arena.h"

#include <algorithm>
#include <utility>

namespace fusile {
namespace {

constexpr int64_t kMaxArenaBytes = int64_t{1} << 56;

}  // namespace

// Each takes the lowest gap that holds it, which is also the likeliest to be in a cache.
Arena plan_arena(const ExecutionPlan& plan, std::span<const int64_t> sizes, int64_t alignment) {
  struct Live {
    StorageId storage;
    int64_t start;
    int64_t end;
  };
  Arena arena{std::vector<int64_t>(plan.storages.size())};
  std::vector<Live> live;  // by address
  for (const ExecutionPlan::Step& step : plan.steps) {
    for (const StorageId storage : step.allocates) {
      const ExecutionPlan::Memory& memory = plan.storages[storage];
      if (memory.source != ExecutionPlan::Memory::Source::Pooled) continue;
      if (std::ranges::count(plan.outputs, storage, &ExecutionPlan::Tensor::storage) > 0) continue;
      const int64_t elements = evaluate(memory.elements, sizes);
      if (elements < 0 || std::max(elements, arena.bytes) > kMaxArenaBytes) throw std::bad_alloc();
      const int64_t bytes = round_up(elements * byte_size(memory.holder.dtype), alignment);
      int64_t start = 0;
      auto next = live.begin();
      for (; next != live.end() && next->start - start < bytes; ++next) start = next->end;
      live.insert(next, {storage, start, start + bytes});
      arena.offsets[storage] = start;
      arena.bytes = std::max(arena.bytes, start + bytes);
    }
    for (const StorageId storage : step.frees)
      std::erase_if(live, [&](const Live& each) { return each.storage == storage; });
  }
  return arena;
}

void pool_all_memory(ExecutionPlan& plan) {
  using enum ExecutionPlan::Memory::Source;
  for (ExecutionPlan::Memory& memory : plan.storages) {
    if (memory.source == Host) memory.source = Pooled;
  }
  // The arena reuses memory by itself.
  for (size_t step = 1; step < plan.steps.size(); ++step) {
    for (const auto& [from, to] : std::exchange(plan.steps[step - 1].recycled, {}))
      plan.steps[step].allocates.push_back(to);
  }
}

}  // namespace fusile
