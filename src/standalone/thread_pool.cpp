#include "standalone/thread_pool.h"

#include <condition_variable>
#include <mutex>
#include <thread>

namespace fusile {
namespace {

class ThreadPool {
 public:
  ThreadPool() {
    for (unsigned i = 1; i < std::thread::hardware_concurrency(); ++i) {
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

}  // namespace

void run_on_thread_pool(int count, const std::function<void(int)>& work) {
  // Never destroyed, since its threads never end.
  static auto* const pool = new ThreadPool;
  if (pool->try_run(count, work)) return;
  for (int number = 0; number < count; ++number) work(number);
}

}  // namespace fusile
