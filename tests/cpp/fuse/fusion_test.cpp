#include <gmock/gmock.h>

#include <algorithm>

#include "fuse/planning.h"

namespace fusile::test {
namespace {

using enum ScalarOp;
using testing::Contains;
using testing::HasSubstr;

TEST(Fusion, SoftmaxIsOneKernelAlongAnyDimension) {
  for (const int dim : {0, 1, 2}) {
    Planning g;
    g.output(g.softmax(g.input({30, Expr::size(0, {2, 1 << 20}, 40), 500}), dim));
    const Plan plan = g.plan();
    EXPECT_EQ(kernels(plan).size(), 1);
    EXPECT_EQ(allocations(plan), 1);
  }
}

TEST(Fusion, AValueIsStoredOnlyForAUserOutsideItsGroup) {
  for (const bool used_outside : {false, true}) {
    Planning g;
    const ValueId sum = g.binary(Add, g.input({512, 768}), g.input({512, 768}));
    g.output(g.softmax(sum, 1));
    if (used_outside) g.output(g.library(sum));
    const Plan plan = g.plan();
    EXPECT_EQ(kernels(plan).size(), 1);
    EXPECT_EQ(allocations(plan), used_outside ? 2 : 1);
  }
}

TEST(Fusion, AReductionJoinsItsEpilogueAcrossAReshape) {
  Planning g;
  const ValueId x = g.input({2, 32, 1000});
  const ValueId sums = g.reduce(Add, g.reshape(x, {2, 8, 4000}), {2});
  g.output(g.binary(Sub, x, g.reshape(g.broadcast(sums, {2, 8, 4}), {2, 32, 1})));
  const Plan plan = g.plan();
  ASSERT_EQ(kernels(plan).size(), 1);
  const Body& body = plan.kernels[0].body();
  EXPECT_EQ(body.axes.size(), 4);
  EXPECT_EQ(std::ranges::count_if(body.terms, [](const Term& term) { return term.as<term::Load>() != nullptr; }), 1);
}

TEST(Fusion, SiblingsShareTheirReads) {
  Planning g;
  const ValueId x = g.input({256, 1024});
  g.output(g.apply(Sin, {x}));
  g.output(g.reshape(g.apply(Cos, {x}), {512, 512}));
  g.output(g.reduce(Add, x, {1}));
  EXPECT_EQ(kernels(g.plan()).size(), 1);
}

TEST(Fusion, SlicesOfACheapValueAreComputedWhereTheyAreUsed) {
  Planning g;
  const ValueId gates = g.binary(Add, g.input({64, 4096}), g.input({64, 4096}));
  g.output(g.binary(Mul, g.slice(gates, 1, 0, 2048), g.slice(gates, 1, 2048, 2048)));
  EXPECT_EQ(kernels(g.plan()).size(), 1);
}

TEST(Fusion, ACostlyValueIsStoredBeforeItIsBroadcast) {
  for (const ScalarOp op : {Neg, Atan}) {
    Planning g;
    g.output(g.binary(Add, g.input({64, 1024}), g.apply(op, {g.input({1024})})));
    EXPECT_EQ(kernels(g.plan()).size(), op == Neg ? 1 : 2);
  }
}

TEST(Fusion, AReductionReadForAnotherRowStaysApart) {
  Planning g;
  const ValueId x = g.input({64, 64});
  const ValueId sums = g.reduce(Add, x, {1});
  g.output(g.binary(Add, g.binary(Add, x, sums), g.permute(sums, {1, 0})));
  const Plan plan = g.plan();
  EXPECT_EQ(kernels(plan).size(), 2);
  EXPECT_THAT(plan.refusals, Contains(testing::Field(&RefusedFusion::text, HasSubstr("another row"))));
}

TEST(Fusion, NoKernelWrapsAroundALibraryCall) {
  Planning g;
  const ValueId before = g.apply(Exp, {g.input({512, 512})});
  g.output(g.binary(Add, before, g.library(before)));
  const Plan plan = g.plan();
  ASSERT_EQ(plan.steps.size(), 3);
  EXPECT_TRUE(std::holds_alternative<Plan::CallStep>(plan.steps[1]));
  EXPECT_THAT(plan.refusals, Contains(testing::Field(&RefusedFusion::text, HasSubstr("between"))));
}

TEST(Fusion, EqualLayersCompileOnce) {
  Planning g;
  ValueId x = g.input({128, 256});
  for (int layer = 0; layer < 30; ++layer) x = g.library(g.softmax(g.binary(Mul, x, g.input({256})), 1));
  g.output(x);
  const Plan plan = g.plan();
  EXPECT_EQ(kernels(plan).size(), 30);
  EXPECT_EQ(plan.kernels.size(), 1);
}

TEST(Fusion, StackedDiamondsOfViewsDoNotMultiply) {
  Planning g;
  ValueId x = g.input({100});
  for (int length = 99; length > 40; --length) x = g.binary(Add, g.slice(x, 0, 0, length), g.slice(x, 0, 1, length));
  g.output(x);
  for (const Bundle& kernel : g.plan().kernels) EXPECT_LT(kernel.body().terms.size(), 1000);
}

TEST(GraphSignature, AKernelStoresStraightIntoAPermutedLayoutWithGaps) {
  Planning g;
  g.output(g.apply(Exp, {g.input({5, 6})}), {1, 11});
  const Plan plan = g.plan();
  ASSERT_EQ(kernels(plan).size(), 1);
  EXPECT_EQ(kernels(plan)[0].buffers.back().storage, plan.outputs[0].storage);
  EXPECT_EQ(plan.outputs[0].layout.strides, (Shape{1, 11}));
}

TEST(GraphSignature, ALibraryResultIsCopiedOnlyIfItMisses) {
  for (const bool misses : {false, true}) {
    Planning g;
    g.output(g.permute(g.library(g.input({5, 6})), {1, 0}), misses ? Shape{5, 1} : Shape{1, 6});
    EXPECT_EQ(kernels(g.plan()).size(), misses ? 1 : 0);
  }
}

TEST(GraphSignature, AnInputIsUpdatedInPlaceUnlessThatRaces) {
  for (const bool races : {false, true}) {
    Planning g;
    const ValueId x = g.input({64, 64});
    g.signature().mutations.push_back({x, g.binary(Mul, x, races ? g.permute(x, {1, 0}) : x)});
    const Plan plan = g.plan();
    EXPECT_EQ(kernels(plan).size(), races ? 2 : 1);
    EXPECT_EQ(allocations(plan), races ? 1 : 0);
  }
}

TEST(GraphSignature, AnUpdateOfPartOfAnInputCostsThatPart) {
  Planning g;
  const ValueId cache = g.input({4, 1000, 64});
  const ValueId layer = g.slice(cache, 0, 2, 1);
  const ValueId key = g.apply(Exp, {g.input({1, 1, 64})});
  const ValueId updated = g.cat({g.slice(layer, 1, 0, 500), key, g.slice(layer, 1, 501, 499)}, 1);
  g.signature().mutations.push_back({cache, g.cat({g.slice(cache, 0, 0, 2), updated, g.slice(cache, 0, 3, 1)}, 0)});
  g.output(g.library(updated));
  const Plan plan = g.plan();
  ASSERT_EQ(kernels(plan).size(), 1);
  EXPECT_EQ(kernels(plan)[0].buffers.back().layout.offset, 2500 * 64);
  EXPECT_EQ(element_count(kernels(plan)[0].buffers.back().sizes), 64);
  EXPECT_EQ(allocations(plan), 0);
}

TEST(GraphSignature, AnInputIsNotEditedWhileItsOldContentsAreNeeded) {
  Planning g;
  const ValueId x = g.input({1000});
  const ValueId updated = g.cat({g.input({10}), g.slice(x, 0, 10, 990)}, 0);
  g.signature().mutations.push_back({x, updated});
  g.output(g.binary(Add, g.library(updated), x));
  const Plan plan = g.plan();
  const auto writes_input = [&](const Plan::KernelStep& step) {
    size_t next = 0;
    bool writes = false;
    for (const auto& [body, members, assumed] : plan.kernels[step.kernel].families) {
      for (size_t i = 0; i < members * body.buffers.size(); ++i) {
        const bool is_input = plan.storages[step.buffers[next++].storage].kind == Storage::Kind::Input;
        writes |= is_input && body.buffers[i % body.buffers.size()].written;
      }
    }
    return writes;
  };
  EXPECT_EQ(std::ranges::count_if(kernels(plan), writes_input), 1);
  EXPECT_TRUE(writes_input(std::get<Plan::KernelStep>(plan.steps.back())));
}

}  // namespace
}  // namespace fusile::test
