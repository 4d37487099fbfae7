#include "runtime/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <mutex>
#include <new>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include "support/fork.h"

namespace fusile {
namespace {

constexpr std::align_val_t kBlockAlignment{64};
/// More than any address space, and little enough that no arithmetic on it overflows.
constexpr int64_t kMaxBytes = int64_t{1} << 60;
constexpr int64_t kMaxIdleBytes = int64_t{1} << 30;
constexpr size_t kMaxIdleBlocks = 256;

/// By how much the pool may outgrow the most that has been on loan at once: this many bytes, and a part of that.
constexpr int64_t kSpareBytes = int64_t{64} << 20;
constexpr int64_t kSparePart = 8;

using Clock = std::chrono::steady_clock;
constexpr std::chrono::seconds kMaxIdleTime(10);

struct Block {
  void* memory;
  int64_t bytes;
  Clock::time_point idle_since = {};
};

/// Rounds up to one of eight steps per doubling, so that sizes which creep upwards still find their block.
int64_t capacity_for(int64_t bytes) {
  const auto step = std::max<int64_t>(64, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8));
  return std::max(step, (bytes + step - 1) / step * step);
}

class Pool {
 public:
  /// A child of `fork` lacks the thread that watches the pool.
  Pool() {
    pthread_atfork(nullptr, nullptr, [] { is_watched_ = false; });
  }

  Block take(int64_t bytes) {
    std::unique_lock lock(mutex_);
    if (const std::optional<Block> similar = take_idle(bytes, 2 * bytes)) return *similar;
    const int64_t most_on_loan = std::max(most_on_loan_, on_loan_ + bytes);
    const int64_t room = most_on_loan + most_on_loan / kSparePart + kSpareBytes - on_loan_ - bytes;
    if (idle_bytes_ > room) {
      if (const std::optional<Block> larger = take_idle(bytes, kMaxBytes)) return *larger;
      shrink_to(room);
    }
    void* memory = ::operator new(bytes, kBlockAlignment, std::nothrow);
    if (memory == nullptr) {
      shrink_to(0);
      return {nullptr, 0};
    }
    on_loan_ += bytes;
    most_on_loan_ = most_on_loan;
    lock.unlock();
    prefer_huge_pages(memory, bytes);
    return {memory, bytes};
  }

  void give_back(Block block) {
    block.idle_since = Clock::now();
    const std::lock_guard lock(mutex_);
    on_loan_ -= block.bytes;
    if (block.bytes > kMaxIdleBytes) return ::operator delete(block.memory, kBlockAlignment);
    idle_.push_back(block);
    idle_bytes_ += block.bytes;
    shrink_to(kMaxIdleBytes);
    if (idle_bytes_ > kUnwatchedBytes && !is_watched_) watch();
  }

  void empty() {
    const std::lock_guard lock(mutex_);
    shrink_to(0);
    most_on_loan_ = on_loan_;
  }

 private:
  /// Less than this is not worth a thread to free it.
  static constexpr int64_t kUnwatchedBytes = int64_t{16} << 20;

  /// Prefers the block that came back last, which is the likeliest to be in a cache.
  std::optional<Block> take_idle(int64_t least, int64_t most) {
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                    [&](const Block& block) { return least <= block.bytes && block.bytes <= most; });
    if (found == idle_.rend()) return {};
    const Block block = *found;
    idle_.erase(std::next(found).base());
    idle_bytes_ -= block.bytes;
    on_loan_ += block.bytes;
    most_on_loan_ = std::max(most_on_loan_, on_loan_);
    return block;
  }

  void free_oldest() {
    ::operator delete(idle_.front().memory, kBlockAlignment);
    idle_bytes_ -= idle_.front().bytes;
    idle_.erase(idle_.begin());
  }

  void shrink_to(int64_t bytes) {
    while (idle_bytes_ > bytes || idle_.size() > kMaxIdleBlocks) free_oldest();
  }

  /// Starts a thread that frees blocks as they grow old, and ends with the last of them.
  void watch() try {
    std::thread([this] {
      std::unique_lock lock(mutex_);
      while (!idle_.empty()) {
        const Clock::time_point deadline = idle_.front().idle_since + kMaxIdleTime;
        lock.unlock();
        std::this_thread::sleep_until(deadline);
        lock.lock();
        while (!idle_.empty() && idle_.front().idle_since + kMaxIdleTime <= Clock::now()) free_oldest();
      }
      most_on_loan_ = on_loan_;
      is_watched_ = false;
    }).detach();
    is_watched_ = true;
  } catch (const std::system_error&) {
    shrink_to(kUnwatchedBytes);
  }

  ForkSafeMutex mutex_;
  std::vector<Block> idle_;  ///< the oldest first
  int64_t idle_bytes_ = 0;
  int64_t on_loan_ = 0;
  int64_t most_on_loan_ = 0;
  static inline bool is_watched_ = false;
};

/// Never destroyed: a thread may still be running a program while the process exits.
Pool& pool() {
  static auto* const instance = new Pool;
  return *instance;
}

}  // namespace

void empty_pool() { pool().empty(); }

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
