#include "runtime/cpu/thread_pool.h"

#include <gmock/gmock.h>

#include <thread>

namespace fusile {
namespace {

TEST(ThreadPool, DoesEachPartOnceForCallersThatCompete) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([] {
      for (int launch = 0; launch < 2000; ++launch) {
        // The workers fall asleep meanwhile.
        if (launch % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
        std::vector<int> counts(launch % 7);
        run_on_thread_pool(static_cast<int>(counts.size()), [&](int part) { ++counts[part]; });
        ASSERT_THAT(counts, testing::Each(1));
      }
    });
  }
}

}  // namespace
}  // namespace fusile
