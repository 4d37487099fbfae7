// A model is hundreds of short launches in a row, and waking a thread takes longer than many of them. So a worker spins
// for a while before it sleeps. Each has the same share of every launch, which it then finds in its own cache.

#include "runtime/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <thread>

#include "runtime/cpu/kernel.h"
#include "support/parallel.h"

namespace fusile {
namespace {

constexpr std::chrono::microseconds kSpinning(500);

void spin_while(const auto& condition) {
  constexpr int kTurnsPerYield = 256;
  for (int turn = 1; condition(); ++turn) {
    // The thread that is waited for may need this core.
    if (turn % kTurnsPerYield == 0) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

class ThreadPool {
 public:
  bool try_run(int count, const std::function<void(int)>& work) {
    if (is_busy_.exchange(true)) return false;
    work_ = &work;
    count_ = count;
    threads_ = hire(std::min(count, cores_) - 1) + 1;
    for (int thread = 1; thread < threads_; ++thread) {
      mailboxes_[thread - 1].state = kPosted;
      mailboxes_[thread - 1].state.notify_one();
    }
    run_share(0);
    for (int thread = 1; thread < threads_; ++thread) take(mailboxes_[thread - 1], thread);
    for (int thread = 1; thread < threads_; ++thread) spin_while([&] { return mailboxes_[thread - 1].state != kIdle; });
    is_busy_ = false;
    return true;
  }

 private:
  static constexpr int kIdle = 0;
  static constexpr int kPosted = 1;
  static constexpr int kTaken = 2;
  struct alignas(cpu::kCacheLineBytes) Mailbox {
    std::atomic<int> state = kIdle;
  };

  /// Gives the number of workers that there are for a launch, which is less if the process may start no more.
  int hire(int wanted) try {
    for (; workers_ < wanted; ++workers_) {
      mailboxes_.resize(workers_ + 1);
      std::thread(&ThreadPool::serve, this, std::ref(mailboxes_.back()), workers_ + 1).detach();
    }
    return wanted;
  } catch (const std::system_error&) {
    return workers_;
  }

  [[noreturn]] void serve(Mailbox& own, int thread) {
    using Clock = std::chrono::steady_clock;
    while (true) {
      spin_while([&, end = Clock::now() + kSpinning] { return own.state != kPosted && Clock::now() < end; });
      if (const int state = own.state; state != kPosted) own.state.wait(state);
      take(own, thread);
    }
  }

  /// The caller does a share itself if its worker has not woken by then.
  void take(Mailbox& mailbox, int thread) const {
    if (int posted = kPosted; !mailbox.state.compare_exchange_strong(posted, kTaken)) return;
    run_share(thread);
    mailbox.state = kIdle;
  }

  void run_share(int thread) const {
    for (int number = thread; number < count_; number += threads_) (*work_)(number);
  }

  const int cores_ = available_cores();
  std::atomic<bool> is_busy_ = false;
  std::deque<Mailbox> mailboxes_;
  int workers_ = 0;
  const std::function<void(int)>* work_ = nullptr;
  int count_ = 0;
  int threads_ = 0;
};

/// Never destroyed, since its threads never end. A child of `fork` has none of them, and so starts a pool of its own.
ThreadPool& thread_pool() {
  static ThreadPool* pool = new ThreadPool;
  [[maybe_unused]] static const int handler = pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
  return *pool;
}

}  // namespace

void run_on_thread_pool(int count, const std::function<void(int)>& work) {
  if (count > 1 && thread_pool().try_run(count, work)) return;
  for (int number = 0; number < count; ++number) work(number);
}

}  // namespace fusile
