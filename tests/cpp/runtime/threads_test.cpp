// Programs on std::thread. `make test-threads` runs this folder under ThreadSanitizer.

#include <gmock/gmock.h>

#include <thread>

#include "compile.h"
#include "graph/builder.h"
#include "runtime/cpu/kernel.h"
#include "runtime/plain_host.h"

namespace fusile {
namespace {

constexpr int64_t kColumns = 1000;
using Floats = std::vector<float>;

/// For x of [rows, kColumns]: exp(x), and its sums along rows, along columns and over everything.
Program sums_of_powers() {
  GraphBuilder graph;
  const Shape sizes{Expr::size(0, {2, 1 << 20}, 300), kColumns};
  const ValueId powers = graph.apply(ScalarOp::Exp, {graph.input(0, DType::Float32, {}, sizes, {kColumns, 1})});
  std::vector<ValueId> outputs{powers};
  for (const std::vector<int>& dims : {std::vector{0}, {1}, {0, 1}}) {
    outputs.push_back(graph.reduce(ScalarOp::Add, powers, dims));
  }
  for (int i = 0; i < outputs.size(); ++i) {
    graph.signature().outputs.push_back({outputs[i], i, {contiguous_strides(graph[outputs[i]].sizes), 0}});
  }
  return compile(std::move(graph).finish());
}

std::vector<Floats> run(const Program& program, int64_t rows, int threads) {
  PlainHost host(threads);
  std::vector<Handle> inputs;
  inputs.push_back(host.allocate({}, {DType::Float32, std::array{rows, kColumns}, std::array{kColumns, int64_t{1}}}));
  auto* x = static_cast<float*>(host.data(inputs[0], true));
  for (int64_t i = 0; i < rows * kColumns; ++i) x[i] = static_cast<float>(i % 97) / 50;
  std::vector<Floats> results;
  for (const Handle& output : program.run(host, std::move(inputs), {&rows, 1})) {
    const auto* first = static_cast<float*>(host.data(output, false));
    results.emplace_back(first, first + host.geometry(output).sizes[0] * host.geometry(output).sizes[1]);
  }
  return results;
}

TEST(Threads, TheirNumberChangesNoBit) {
  const Program program = sums_of_powers();
  // With the most rows, threads take over pieces of each other's shares.
  for (const int64_t rows : {3, 300, 3000}) {
    const std::vector<Floats> expected = run(program, rows, 1);
    for (const int threads : {2, 3, 16}) EXPECT_EQ(run(program, rows, threads), expected) << threads << " threads";
  }
}

TEST(Threads, CallersRaceToCompileVariantsAndShareThePool) {
  const Program program = sums_of_powers();
  constexpr std::array<int64_t, 3> kRows{5, 64, 301};
  std::array<std::vector<Floats>, 2 * kRows.size()> results;
  {
    std::vector<std::jthread> callers;
    for (size_t i = 0; i < results.size(); ++i) {
      callers.emplace_back([&, i] { results[i] = run(program, kRows[i % kRows.size()], 3); });
    }
  }
  for (size_t i = 0; i < results.size(); ++i) EXPECT_EQ(results[i], run(program, kRows[i % kRows.size()], 1));
}

TEST(Threads, SharesOfManyTasksEndOnCacheLines) {
  for (const int64_t shares : {2, 3, 16}) {
    constexpr int64_t kTasks = 100'003;
    EXPECT_EQ(cpu::first_task_of(0, shares, kTasks), 0);
    EXPECT_EQ(cpu::first_task_of(shares, shares, kTasks), kTasks);
    for (int64_t share = 1; share < shares; ++share) {
      EXPECT_EQ(cpu::first_task_of(share, shares, kTasks) % 64, 0);
      EXPECT_LE(std::abs(cpu::first_task_of(share, shares, kTasks) - kTasks * share / shares), 64);
    }
    EXPECT_EQ(cpu::first_task_of(1, shares, shares), 1);
  }
}

}  // namespace
}  // namespace fusile
