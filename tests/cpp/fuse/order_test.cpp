#include <gmock/gmock.h>

#include "fuse/planning.h"

namespace fusile {
namespace {

using enum ScalarOp;
using test::Planning;

/// A letter for each step: a Library call or a Kernel.
std::string kinds_of(const Plan& plan) {
  std::string kinds;
  for (const Plan::Step& step : plan.steps) kinds += std::holds_alternative<Plan::CallStep>(step) ? 'L' : 'K';
  return kinds;
}

TEST(Order, WhatFreesMemoryRunsAsSoonAsItCan) {
  Planning graph;
  const ValueId x = graph.library(graph.input({1024, 1024}));
  std::vector<ValueId> large;
  for (int i = 0; i < 4; ++i) large.push_back(graph.library(x));
  for (const ValueId value : large) graph.output(graph.reduce(Add, value, {1}));
  EXPECT_EQ(kinds_of(graph.plan()), "LLKLKLLKK");
}

TEST(Order, WhatFreesNothingWaitsUntilItIsNeeded) {
  Planning graph;
  const ValueId early = graph.apply(Neg, {graph.input({1024, 1024})});
  const ValueId sums = graph.reduce(Add, graph.library(graph.library(graph.input({1024, 1024}))), {1});
  graph.output(graph.library(sums));
  const op::Call both{.name = "library", .operand_strides = {{1024, 1}, {1, 1}}};
  graph.output(graph.result(graph.call(both, {early, sums}), DType::Float32, {}, {}, {0, {}}));
  EXPECT_EQ(kinds_of(graph.plan()), "LLKLKL");
}

TEST(Order, TheProgramsOrderStandsWhereThePeakWouldHardlyFall) {
  Planning graph;
  const ValueId x = graph.input({4096, 4096});
  const ValueId small = graph.apply(Neg, {graph.input({1024, 1024})});
  const ValueId large = graph.library(graph.library(x));
  graph.output(graph.library(small));
  graph.output(large);
  EXPECT_EQ(kinds_of(graph.plan()).front(), 'K');
}

/// The most library results that any kernel reads.
size_t widest_sum(const Shape& sizes) {
  Planning graph;
  const ValueId x = graph.input(sizes);
  ValueId total = graph.library(x);
  for (int i = 0; i < 32; ++i) total = graph.apply(Add, {total, graph.library(x)});
  graph.output(total);
  size_t widest = 0;
  for (const Plan::KernelStep& kernel : test::kernels(graph.plan()))
    widest = std::max(widest, kernel.buffers.size() - 1);
  return widest;
}

TEST(Fences, ALargeRunningSumIsTakenAFewTermsAtATime) { EXPECT_LE(widest_sum({4096, 4096}), 4); }

TEST(Fences, ASmallOneIsOneKernel) { EXPECT_EQ(widest_sum({64, 64}), 33); }

TEST(Fences, OneThatMayGrowIsTreatedAsLarge) { EXPECT_LE(widest_sum({Expr::size(0, {2, 1 << 20}, 64), 64}), 4); }

}  // namespace
}  // namespace fusile
