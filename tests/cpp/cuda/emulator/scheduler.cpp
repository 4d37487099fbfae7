#include "cuda/emulator/scheduler.h"

#include <algorithm>
#include <span>
#include <vector>

#include "cuda/gpu.h"
#include "support/error.h"

namespace fusile::cuda {
namespace {

using State = EmulatedThread::State;

/// Owns the threads that are still waiting when another fails.
struct Block {
  Block(unsigned block, unsigned count) {
    for (unsigned number = 0; number < count; ++number) threads.push_back({.block = block, .number = number});
  }
  ~Block() {
    for (const EmulatedThread& thread : threads) {
      if (thread.state != State::Finished) thread.rest.destroy();
    }
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  std::vector<EmulatedThread> threads;
};

void resume(EmulatedThread& thread) {
  thread.state = State::Finished;
  thread.rest.resume();
}

/// The state that all the threads must share.
State common_state(std::span<const EmulatedThread> threads) {
  for (const EmulatedThread& thread : threads) {
    if (thread.failed_assertion != nullptr) throw IndexError(text("device-side assertion: ", thread.failed_assertion));
  }
  const State state = threads[0].state;
  FUSILE_CHECK(std::ranges::all_of(threads, [&](const EmulatedThread& thread) { return thread.state == state; }),
               "threads diverge at a barrier or a shuffle");
  return state;
}

void finish_shuffles(std::span<EmulatedThread> warp) {
  while (common_state(warp) == State::AtShuffle) {
    for (size_t lane = 0; lane < warp.size(); ++lane) {
      const size_t other = lane ^ warp[lane].shuffle_mask;
      FUSILE_CHECK(other < warp.size(), "a shuffle reads from a thread that does not exist");
      warp[lane].received = warp[other].sent;
    }
    std::ranges::for_each(warp, resume);
  }
}

/// Takes every warp to the next barrier, or to its end.
void run_warps(std::span<EmulatedThread> block, const auto& run) {
  for (size_t first = 0; first < block.size(); first += kWarpThreads) {
    const auto warp = block.subspan(first, std::min<size_t>(kWarpThreads, block.size() - first));
    std::ranges::for_each(warp, run);
    finish_shuffles(warp);
  }
}

}  // namespace

void run_grid(EmulatedEntry* entry, unsigned blocks, unsigned threads, void** arguments) {
  FUSILE_CHECK(threads <= kMaxBlockThreads);
  for (unsigned number = 0; number < blocks; ++number) {
    Block block(number, threads);
    run_warps(block.threads, [&](EmulatedThread& thread) { entry(&thread, arguments); });
    while (common_state(block.threads) == State::AtBarrier) run_warps(block.threads, resume);
  }
}

}  // namespace fusile::cuda
