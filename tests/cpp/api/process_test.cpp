// The library as a guest in a process that forks, limits its cores, or has small stacks.
#include <gmock/gmock.h>
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "fusile/fusile.h"

namespace {

using namespace fusile;

/// Compiles a kernel that keeps its rows between passes, and runs it on several threads.
bool compiles_and_runs(int64_t columns) {
  constexpr int64_t kRows = 8;
  Builder graph;
  const Tensor powers = elementwise("exp", {graph.input(DType::Float32, {kRows, columns})});
  graph.output((powers / powers.max({1})) * 3);
  const std::vector<float> input(kRows * columns, 0.5F);
  std::vector<float> output(input.size());
  Executable(graph).run({input.data()}, {output.data()});
  return std::ranges::count(output, 3.0F) == std::ssize(output);
}

/// Whether `work` returns true in a child, within a minute.
bool holds_in_a_child(const auto& work) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(work() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Process, ASmallStackIsEnough) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 192 << 10);
  bool is_right = false;
  const auto work = [](void* result) -> void* {
    *static_cast<bool*>(result) = compiles_and_runs(60'000);
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, work, &is_right), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  EXPECT_TRUE(is_right);
}

TEST(Process, AChildThatMayUseOneCoreStartsNoThread) {
  EXPECT_TRUE(holds_in_a_child([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if (sched_setaffinity(0, sizeof one, &one) != 0 || !compiles_and_runs(50'000)) return false;
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}) == 1;
  }));
}

// The sanitizer's own allocator keeps its locks across a fork.
#ifndef __SANITIZE_ADDRESS__
TEST(Process, AChildCanCompileWhateverOtherThreadsWereDoing) {
  ASSERT_TRUE(compiles_and_runs(20'000));
  const std::jthread busy([](const std::stop_token& stop) {
    for (int64_t columns = 20'000; !stop.stop_requested(); ++columns) compiles_and_runs(columns);
  });
  for (int round = 0; round < 20; ++round) ASSERT_TRUE(holds_in_a_child([] { return compiles_and_runs(30'000); }));
}
#endif

}  // namespace
