#include "support/parallel.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace fusile {

void run_in_parallel(size_t count, const std::function<void(size_t)>& work, const Interruption& interruption) {
  std::atomic<size_t> next = 0;
  const auto take_turns = [&](const Interruption& before_each) {
    for (size_t number = next++; number < count; number = next++) {
      before_each();
      work(number);
    }
  };
  const size_t threads = std::min<size_t>(std::thread::hardware_concurrency(), count);
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < threads; ++i) helpers.push_back(std::async(std::launch::async, take_turns, [] {}));
  try {
    take_turns(interruption);
  } catch (...) {
    next = count;  // the helpers are waited for, so leave them nothing to start
    throw;
  }
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace fusile
