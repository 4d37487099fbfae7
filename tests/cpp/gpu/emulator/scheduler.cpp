#include "gpu/emulator/scheduler.h"

#include <algorithm>
#include <deque>
#include <span>
#include <vector>

#include "backend/gpu/gpu_info.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

using State = EmulatedThread::State;

/// What shared memory holds before it is written: NaN in every floating type.
constexpr unsigned char kStale = 0xff;

/// Owns the threads that are still waiting when another fails.
struct Block {
  Block(unsigned block, const Grid& grid, std::span<EmulatedPeer> cluster) : shared(grid.dynamic_shared_bytes, kStale) {
    const unsigned rank = block % grid.cluster;
    cluster[rank] = {shared.data()};
    for (unsigned number = 0; number < grid.threads; ++number) {
      threads.push_back({.block = block, .number = number, .cluster = cluster.data(), .rank = rank});
    }
  }
  ~Block() {
    for (const EmulatedThread& thread : threads) {
      if (thread.state != State::Finished) thread.rest.destroy();
    }
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  std::vector<unsigned char> shared;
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

/// Takes every block to the cluster's next barrier, or to its end. True for a barrier.
bool run_blocks(std::deque<Block>& blocks, std::span<EmulatedPeer> cluster, const auto& run) {
  for (size_t rank = 0; rank < blocks.size(); ++rank) {
    const std::span threads(blocks[rank].threads);
    run_warps(threads, run);
    while (common_state(threads) == State::AtBarrier) run_warps(threads, resume);
    cluster[rank].has_exited = threads[0].state == State::Finished;
    FUSILE_CHECK(cluster[rank].has_exited == cluster[0].has_exited, "blocks diverge at a cluster's barrier");
  }
  return !cluster[0].has_exited;
}

}  // namespace

void run_grid(EmulatedEntry* entry, const Grid& grid, void** arguments) {
  FUSILE_CHECK(grid.threads <= kMaxBlockThreads && grid.cluster <= kMaxClusterBlocks &&
               grid.blocks % grid.cluster == 0);
  for (unsigned first = 0; first < grid.blocks; first += grid.cluster) {
    std::vector<EmulatedPeer> cluster(grid.cluster);
    std::deque<Block> blocks;
    for (unsigned rank = 0; rank < grid.cluster; ++rank) blocks.emplace_back(first + rank, grid, cluster);
    bool waits = run_blocks(blocks, cluster, [&](EmulatedThread& thread) { entry(&thread, arguments); });
    while (waits) waits = run_blocks(blocks, cluster, resume);
  }
}

}  // namespace fusile::gpu
