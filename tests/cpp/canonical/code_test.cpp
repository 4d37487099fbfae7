// A kernel is a function of its group: its code depends neither on the order of the graph's nodes, nor on when during
// fusion it is asked for.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "backend/cpu/target.h"
#include "backend/gpu/target.h"
#include "fuse/extract.h"
#include "fuse/materialize.h"
#include "fuse/planning.h"
#include "reference/random_graph.h"
#include "support/text.h"

namespace fusile::test {
namespace {

std::shared_ptr<const Target> cpu_target(Device /*device*/) {
  static const auto target = cpu::make_target();
  return target;
}

const CompileOptions kOnCpu{cpu_target};

/// The LLVM IR and the CUDA for a body.
std::string generated_code(const Body& general) {
  static const std::shared_ptr<const Target> gpu =
      std::make_shared<gpu::GpuTarget>(gpu::GpuInfo{90, 132, 2048, 1.7e9, 3e12}, std::identity(), nullptr);
  Assumptions assumptions{.alignments = std::vector(general.buffers.size(), 16)};
  std::vector<int64_t> hints;
  for (const Expr& size : general.sizes) {
    assumptions.sizes.push_back({1, size.range()});
    hints.push_back(size.hint());
  }
  Bundle kernel{{{specialise(general, assumptions, hints), 1, assumptions}}};
  std::string code;
  for (const auto& target : {cpu_target({}), gpu}) {
    kernel.families[0].body.target = target->shared_info();
    code += target->compile(kernel, target->choose(kernel)).source;
  }
  return code;
}

/// The same graph, with its nodes in another order that still has operands first.
Graph shuffled(const Graph& graph, uint64_t seed) {
  std::mt19937_64 random(seed);
  Graph result{{}, graph.signature, graph.origins};
  std::vector<ValueId> renamed(graph.size(), -1);
  while (result.size() < graph.size()) {
    const auto value = static_cast<ValueId>(random() % graph.size());
    Node node = graph[value];
    for (ValueId& operand : node.operands) operand = renamed[operand];
    if (renamed[value] >= 0 || std::ranges::count(node.operands, -1) > 0) continue;
    renamed[value] = result.size();
    result.nodes.push_back(node);
  }
  for (GraphSignature::Output& output : result.signature.outputs) {
    output.value = renamed[output.value];
    if (output.input) output.input = renamed[*output.input];
  }
  for (auto& [input, value] : result.signature.mutations)
    std::tie(input, value) = std::pair(renamed[input], renamed[value]);
  return result;
}

TEST(GeneratedCode, IsTheSameForAnyOrderOfLookAlikeOutputs) {
  Planning g;
  const ValueId x = g.input({64, 300});
  const ValueId y = g.input({64, 300});
  for (const ValueId operand : {x, y}) g.output(g.apply(ScalarOp::Sin, {operand}));
  g.output(g.softmax(g.binary(ScalarOp::Sub, x, y), 1));
  const Graph graph = std::move(g).finish();
  const Plan original = make_plan(graph, kOnCpu);
  ASSERT_EQ(original.kernels.size(), 1);
  const std::string expected = generated_code(original.kernels.at(0).body());
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const Plan plan = make_plan(shuffled(graph, seed), kOnCpu);
    ASSERT_EQ(plan.kernels.size(), 1);
    EXPECT_EQ(generated_code(plan.kernels.at(0).body()), expected);
  }
}

TEST(GeneratedCode, IsTheSameForRandomGraphsInAnyOrder) {
  int compared = 0;
  for (uint64_t seed = 0; seed < 150; ++seed) {
    const Graph graph = reference::random_graph(seed).graph;
    const Plan original = make_plan(graph, kOnCpu);
    const Plan reordered = make_plan(shuffled(graph, seed), kOnCpu);
    // Greedy merging may cut a graph differently in another order. With one kernel, the group is the same one.
    const auto is_one_group = [](const Plan& plan) { return plan.steps.size() == 1 && plan.kernels.at(0).is_single(); };
    if (!is_one_group(original) || !is_one_group(reordered)) continue;
    EXPECT_EQ(generated_code(original.kernels.at(0).body()), generated_code(reordered.kernels.at(0).body()))
        << "seed " << seed;
    ++compared;
  }
  EXPECT_GE(compared, 20);
}

TEST(GeneratedCode, IsTheSameForACandidateAsAfterFusion) {
  Planning g;
  const ValueId probabilities = g.softmax(g.library(g.input({64, 300})), 1);
  g.output(g.apply(ScalarOp::Tanh, {g.library(probabilities)}));
  Graph graph = std::move(g).finish();
  const Plan plan = make_plan(graph, kOnCpu);

  const BufferAssignment assignment = assign_buffers(graph);
  FusionPolicy cost_model;
  const std::vector<bool> roots = choose_materialized(graph, assignment, cpu_target, cost_model);
  std::vector<ValueId> members;
  for (ValueId value = 0; value <= probabilities; ++value) {
    if (roots[value]) members.push_back(value);
  }
  ASSERT_GE(members.size(), 3);
  const auto candidate = Extractor(graph, assignment, roots).extract(members, {&probabilities, 1});
  EXPECT_EQ(generated_code(std::get<Body>(analyse(std::get<Extract>(candidate).group, cpu_target({})->shared_info()))),
            generated_code(plan.kernels.at(0).body()));
}

}  // namespace
}  // namespace fusile::test
