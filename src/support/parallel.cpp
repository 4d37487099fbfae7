#include "support/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <system_error>

#include "support/error.h"
#include "support/floating_point.h"
#include "support/fork.h"

namespace fusile {
namespace {

/// LLVM and NVRTC recurse deeply, and the process may give its threads much less.
constexpr size_t kStackBytes = size_t{16} << 20;
constexpr std::chrono::milliseconds kInterruptionInterval(10);

thread_local bool is_worker = false;

/// A thread that is joined when it is dropped.
class Worker {
 public:
  explicit Worker(const std::function<void()>& work) : task_(work), result_(task_.get_future()) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    const int failure = pthread_create(&thread_, &attributes, run, this);
    pthread_attr_destroy(&attributes);
    require(failure == 0, "cannot start a thread to compile on: ", std::generic_category().message(failure));
  }
  ~Worker() { pthread_join(thread_, nullptr); }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Throws what the work or the interruption does.
  void finish(const Interruption& interruption) {
    while (result_.wait_for(kInterruptionInterval) != std::future_status::ready) interruption();
    result_.get();
  }

 private:
  static void* run(void* worker) {
    const DefaultFloatingPoint mode;
    is_worker = true;
    static_cast<Worker*>(worker)->task_();
    return nullptr;
  }

  std::packaged_task<void()> task_;
  std::future<void> result_;
  pthread_t thread_{};
};

}  // namespace

int available_cores() {
  cpu_set_t cores;
  // The set is too small only on a machine with over 1,024 cores.
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

void with_large_stack(const std::function<void()>& work) {
  // Asking is slow for the main thread, whose stack the C library finds in a file.
  thread_local const bool has_one = [] {
    pthread_attr_t attributes;
    size_t bytes = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return false;
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
    return bytes >= kStackBytes / 4;
  }();
  if (has_one) return work();
  run_in_parallel(1, [&](size_t /*number*/) { work(); });
}

void run_in_parallel(size_t count, const std::function<void(size_t)>& work, const Interruption& interruption) {
  if (is_worker) {
    for (size_t number = 0; number < count; ++number) work(number);
    return;
  }
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t number = next++; number < count; number = next++) {
      const auto no_fork = delay_fork();
      work(number);
    }
  };
  std::deque<Worker> workers;
  try {
    interruption();
    while (workers.size() < std::min<size_t>(available_cores(), count)) workers.emplace_back(take_turns);
    for (Worker& worker : workers) worker.finish(interruption);
  } catch (...) {
    next = count;  // the workers are waited for, so leave them nothing to start
    throw;
  }
}

}  // namespace fusile
