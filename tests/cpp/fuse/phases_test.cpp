#include "kernel/schedule/tile_phases.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "fuse/planning.h"
#include "kernel/schedule/min_cut.h"

namespace fusile {
namespace {

using enum ScalarOp;
using test::Planning;

TEST(MinCut, TakesTheLightestVerticesNearestToTheSources) {
  const std::vector<std::pair<int, int>> edges{{0, 2}, {1, 2}, {2, 3}, {3, 4}};
  EXPECT_THAT(min_cut(std::vector{2, 2, 3, 3, 8}, edges, std::vector{0, 1}, std::vector{4}), testing::ElementsAre(2));
  EXPECT_THAT(min_cut(std::vector{1, 1, 3, 3, 8}, edges, std::vector{0, 1}, std::vector{4}),
              testing::ElementsAre(0, 1));
}

std::pair<int, size_t> bytes_and_phases(Planning& graph) {
  const Plan plan = graph.plan();
  EXPECT_EQ(plan.steps.size(), 1);
  const Body& body = plan.kernels.at(0).body();
  const std::vector<TilePhase> phases = split_into_phases(body, find_transposition(body).value());
  return {crossing_bytes(body, phases), phases.size()};
}

TEST(Phases, CrossWhereTheGraphIsNarrowest) {
  Planning graph;
  const ValueId greater = graph.apply(Lt, {graph.input({300, 200}), graph.input({300, 200})});
  graph.output(graph.apply(Add, {graph.cast(graph.permute(greater, {1, 0}), DType::Float32), graph.input({200, 300})}));
  EXPECT_EQ(bytes_and_phases(graph), std::pair(1, size_t{2}));
}

TEST(Phases, CrossBackForAnOutputThatNeedsBothSides) {
  Planning graph;
  const ValueId sum = graph.apply(Add, {graph.permute(graph.input({300, 200}), {1, 0}), graph.input({200, 300})});
  graph.output(sum);
  graph.output(graph.apply(Neg, {sum}), {1, 200});
  EXPECT_EQ(bytes_and_phases(graph), std::pair(8, size_t{3}));
}

}  // namespace
}  // namespace fusile
