#include "frontend/cpp/thread_pool.h"

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "support/fork.h"
#include "support/parallel.h"

namespace fusile {
namespace {

class ThreadPool {
 public:
  ThreadPool() {
    for (int i = 1; i < available_cores(); ++i) {
      std::thread([this] {
        std::unique_lock lock(mutex_);
        while (true) {
          has_work_.wait(lock, [&] { return next_ < count_; });
          take_turns(lock);
        }
      }).detach();
    }
  }

  bool try_run(int count, const std::function<void(int)>& work) {
    std::unique_lock lock(mutex_);
    if (work_ != nullptr) return false;
    work_ = &work;
    next_ = 0;
    count_ = unfinished_ = count;
    has_work_.notify_all();
    take_turns(lock);
    is_finished_.wait(lock, [&] { return unfinished_ == 0; });
    work_ = nullptr;
    return true;
  }

 private:
  void take_turns(std::unique_lock<std::mutex>& lock) {
    while (next_ < count_) {
      const int number = next_++;
      const std::function<void(int)>& work = *work_;
      lock.unlock();
      work(number);
      lock.lock();
      if (--unfinished_ == 0) is_finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable is_finished_;
  const std::function<void(int)>* work_ = nullptr;
  int next_ = 0;
  int count_ = 0;
  int unfinished_ = 0;
};

/// Never destroyed, since its threads never end. A child of `fork` has none of them, and so starts a pool of its own.
ThreadPool& thread_pool() {
  static auto& mutex = *new ForkSafeMutex;
  static ThreadPool* pool = nullptr;
  [[maybe_unused]] static const int handler = pthread_atfork(nullptr, nullptr, [] { pool = nullptr; });
  const std::lock_guard lock(mutex);
  if (pool == nullptr) pool = new ThreadPool;
  return *pool;
}

}  // namespace

void run_on_thread_pool(int count, const std::function<void(int)>& work) {
  if (thread_pool().try_run(count, work)) return;
  for (int number = 0; number < count; ++number) work(number);
}

}  // namespace fusile
