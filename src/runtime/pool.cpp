#include "runtime/pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <new>
#include <vector>

namespace fusile {
namespace {

constexpr std::align_val_t kAlignment{64};
/// More than any address space, and little enough that no arithmetic on it overflows.
constexpr int64_t kMaxBytes = int64_t{1} << 60;
constexpr int64_t kMaxIdleBytes = int64_t{1} << 30;
constexpr size_t kMaxIdleBlocks = 256;

struct Block {
  void* memory;
  int64_t bytes;
};

/// Rounds up to one of eight steps per doubling, so that sizes which creep upwards still find their block.
int64_t capacity_for(int64_t bytes) {
  const auto step = std::max<int64_t>(64, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8));
  return std::max(step, (bytes + step - 1) / step * step);
}

class Pool {
 public:
  /// Prefers the block that came back last, which is the likeliest to be in a cache.
  Block take(int64_t bytes) {
    std::unique_lock lock(mutex_);
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Block& block) {
      return bytes <= block.bytes && block.bytes <= 2 * bytes;
    });
    if (found == idle_.rend()) {
      lock.unlock();
      void* memory = ::operator new(bytes, kAlignment, std::nothrow);
      if (memory == nullptr) {
        lock.lock();
        shrink_to(0);
        return {nullptr, 0};
      }
      prefer_huge_pages(memory, bytes);
      return {memory, bytes};
    }
    const Block block = *found;
    idle_.erase(std::next(found).base());
    idle_bytes_ -= block.bytes;
    return block;
  }

  void give_back(Block block) {
    if (block.bytes > kMaxIdleBytes) return ::operator delete(block.memory, kAlignment);
    const std::lock_guard lock(mutex_);
    idle_.push_back(block);
    idle_bytes_ += block.bytes;
    shrink_to(kMaxIdleBytes);
  }

 private:
  void shrink_to(int64_t bytes) {
    while (idle_bytes_ > bytes || idle_.size() > kMaxIdleBlocks) {
      ::operator delete(idle_.front().memory, kAlignment);
      idle_bytes_ -= idle_.front().bytes;
      idle_.erase(idle_.begin());
    }
  }

  std::mutex mutex_;
  std::vector<Block> idle_;
  int64_t idle_bytes_ = 0;
};

/// Never destroyed: a thread may still be running a program while the process exits.
Pool& pool() {
  static auto* const instance = new Pool;
  return *instance;
}

}  // namespace

void prefer_huge_pages(void* memory, int64_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  size_t room = bytes;
  if (room < 2 * kHugePage || std::align(kHugePage, kHugePage, memory, room) == nullptr) return;
  madvise(memory, room / kHugePage * kHugePage, MADV_HUGEPAGE);  // only a hint, so a refusal does not matter
}

PooledBlock::PooledBlock(int64_t count, int element_bytes) {
  if (count < 0 || count > kMaxBytes / element_bytes) return;
  const Block block = pool().take(capacity_for(count * element_bytes));
  memory_ = {block.memory, GiveBack{block.bytes}};
}

void PooledBlock::GiveBack::operator()(void* memory) const { pool().give_back({memory, bytes}); }

}  // namespace fusile
