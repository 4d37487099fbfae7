#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <future>

#include "cpu/kernel_runner.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

using enum DType;
using enum ScalarOp;
using reference::Numbers;
using reference::Tensor;
using testing::HasSubstr;

/// Sizes that are empty, within a vector, ragged, and whole vectors.
const std::vector<Numbers> kMatrixSizes{{0, 5}, {5, 0}, {1, 1}, {7, 3}, {3, 64}, {19, 77}, {70, 17}};

ValueId softmax(TestGroup& group, ValueId x, const std::vector<int>& dims) {
  const ValueId powers = group.apply(Exp, {group.apply(Sub, {x, group.spread(Max, x, dims)})});
  return group.apply(Div, {powers, group.spread(Add, powers, dims)});
}

/// A matrix times a column, plus a row.
ValueId scaled_and_shifted(TestGroup& group, const Shape& sizes) {
  const ValueId x = group.argument(Float32, sizes);
  const ValueId scale = group.broadcast(group.argument(Float32, {sizes[0], 1}), sizes);
  const ValueId shift = group.broadcast(group.argument(Float32, {sizes[1]}), sizes);
  return group.apply(Fma, {x, scale, shift});
}

TEST(Pointwise, BroadcastsAtStaticSizes) {
  for (const Numbers& sizes : kMatrixSizes) {
    TestGroup group;
    group.store({scaled_and_shifted(group, {sizes[0], sizes[1]})});
    group.expect_all_schedules_right();
  }
}

TEST(Pointwise, BroadcastsAtSymbolicSizes) {
  TestGroup group;
  group.store({scaled_and_shifted(group, {group.symbol(20), group.symbol(40)})});
  group.expect_all_schedules_right(kMatrixSizes);
}

TEST(Pointwise, NoAxes) {
  TestGroup group;
  group.store({group.apply(Sin, {group.argument(Float32, {})})});
  group.expect_all_schedules_right();
}

TEST(Pointwise, ManyAxesInConflictingOrders) {
  TestGroup group;
  const ValueId x = group.permute(group.argument(Int16, {2, 3, 5, 2, 7, 3}), {4, 2, 5, 0, 3, 1});
  const ValueId y = group.argument(Int16, {7, 5, 3, 2, 2, 3});
  group.store({group.apply(Sub, {x, y}), group.apply(Lt, {x, y})});
  group.expect_all_schedules_right();
}

TEST(Pointwise, GuardedReads) {
  TestGroup group;
  const Expr rows = group.symbol(9);
  const ValueId left = group.argument(BFloat16, {rows, group.symbol(21)});
  const ValueId right = group.broadcast(group.argument(BFloat16, {rows, 1}), {rows, 6});
  group.store({group.cast(group.cat({left, right}, 1), Float32)});
  group.expect_all_schedules_right(kMatrixSizes);
}

TEST(Pointwise, StreamsLargeOutputsWhoseRowsAreMisaligned) {
  TestGroup group;
  group.store({scaled_and_shifted(group, {1 << 14, 1001})});
  EXPECT_THAT(group.compile(group.chosen())->image().source, HasSubstr("nontemporal"));
}

TEST(Prefetching, LeavesResultsAlone) {
  for (const bool reduces : {false, true}) {
    TestGroup group;
    const ValueId x = group.argument(Float64, {70, 1001});
    group.store({reduces ? softmax(group, x, {1}) : group.apply(Neg, {x})});
    Schedule schedule = group.chosen();
    schedule.knobs["prefetch"] = 1024;
    const auto kernel = group.compile(schedule);
    EXPECT_THAT(kernel->image().source, HasSubstr("llvm.prefetch"));
    group.expect_right(*kernel, group.random_inputs());
  }
}

TEST(Prefetching, LeavesColumnSumsAlone) {
  TestGroup group;
  group.store({softmax(group, group.argument(Float64, {70, 1001}), {0})});
  Schedule schedule = group.chosen();
  schedule.knobs["prefetch_below"] = 1;
  const auto kernel = group.compile(schedule);
  EXPECT_THAT(kernel->image().source, HasSubstr("llvm.prefetch"));
  group.expect_right(*kernel, group.random_inputs());
}

class EveryChoiceOfDims : public testing::TestWithParam<std::vector<int>> {};

TEST_P(EveryChoiceOfDims, SoftmaxAtStaticSizes) {
  TestGroup group;
  group.store({softmax(group, group.argument(Float32, {5, 19, 37}), GetParam())});
  group.expect_all_schedules_right();
}

TEST_P(EveryChoiceOfDims, MomentsAtSymbolicSizes) {
  TestGroup group;
  const Shape sizes{group.symbol(5, 8), group.symbol(9, 32), group.symbol(30, 100)};
  const ValueId x = group.argument(Float32, sizes, Shape{sizes[1] * (sizes[2] + 3), sizes[2] + 3, 1});
  const ValueId centred = group.apply(Sub, {x, group.spread(Add, x, GetParam())});
  const ValueId squares = group.reduce(Add, group.apply(Mul, {centred, centred}), GetParam());
  group.store({centred, group.apply(Sqrt, {squares})});
  group.expect_all_schedules_right({{0, 3, 4}, {3, 0, 4}, {3, 4, 0}, {1, 1, 1}, {2, 16, 64}, {7, 19, 37}});
}

INSTANTIATE_TEST_SUITE_P(, EveryChoiceOfDims,
                         testing::ValuesIn(std::vector<std::vector<int>>{
                             {0}, {1}, {2}, {0, 1}, {0, 2}, {1, 2}, {0, 1, 2}}),
                         [](const auto& test) { return "dims" + join(test.param, ""); });

TEST(Reduction, EveryCombinerAndDType) {
  for (const DType dtype : {Bool, UInt8, Int8, Int16, Int32, Int64, Float32, Float64}) {
    TestGroup group;
    const ValueId x = group.argument(dtype, {11, 21});
    std::vector<ValueId> outputs;
    for (const ScalarOp op : dtype == Bool ? std::vector{And, Or} : std::vector{Add, Mul, Min, Max}) {
      outputs.push_back(group.reduce(op, x, {1}));
    }
    group.store(outputs);
    group.expect_all_schedules_right();
  }
}

TEST(Reduction, OfAValueThatIsTheSameAlongTheRow) {
  TestGroup group;
  group.store({group.reduce(Add, group.broadcast(group.argument(Int32, {6, 1}), {6, 21}), {1})});
  group.expect_all_schedules_right();
}

TEST(Reduction, OverAnEmptyDimensionGivesTheIdentity) {
  TestGroup group;
  group.store({group.reduce(Mul, group.argument(Float32, {6, 0}), {1})});
  group.expect_all_schedules_right();
}

TEST(Reduction, DoesNotDependOnTheThreadCount) {
  TestGroup group;
  group.store({softmax(group, group.cast(group.argument(Int8, {2, 100'003}), Float32), {1})});
  ASSERT_GT(group.chosen().knobs.at("split"), 1);
  const std::vector<Tensor> inputs = group.random_inputs();
  for (const Schedule& schedule : group.schedules()) {
    const auto kernel = group.compile(schedule);
    const Tensor alone = group.run(*kernel, inputs, {}, 1)[0];
    EXPECT_TRUE(std::ranges::equal(alone.bytes(), group.run(*kernel, inputs, {}, 5)[0].bytes())) << to_text(schedule);
  }
}

/// Added one by one in float32, these would be wrong by a percent.
TEST(Reduction, LongSumsStayAccurate) {
  constexpr int64_t kCount = 1 << 21;
  for (const int dim : {0, 1}) {
    TestGroup group;
    group.store({group.reduce(Add, group.argument(Float32, dim == 0 ? Shape{kCount, 2} : Shape{2, kCount}), {dim})});
    const std::vector<Tensor> inputs = group.random_inputs();
    std::fill_n(reinterpret_cast<float*>(inputs[0].data), 2 * kCount, 0.1F);
    const Tensor sums = group.run(*group.compile(group.chosen()), inputs)[0];
    EXPECT_NEAR(std::get<double>(sums.get({0, 0})) / kCount, 0.1F, 2e-7);
  }
}

TEST(Target, RejectsAnIllegalSchedule) {
  TestGroup group;
  group.store({scaled_and_shifted(group, {4, 8})});
  Schedule schedule = group.chosen();
  schedule.knobs["lanes"] = 3;
  EXPECT_THAT([&] { group.compile(schedule); }, testing::ThrowsMessage<Error>(HasSubstr("lanes=3")));
}

TEST(Target, CompilesOnManyThreadsAtOnce) {
  TestGroup group;
  group.store({softmax(group, group.argument(Float32, {9, 50}), {1})});
  std::vector<std::future<std::unique_ptr<Kernel>>> kernels;
  for (const Schedule& schedule : group.schedules()) {
    kernels.push_back(std::async(std::launch::async, [&group, schedule] { return group.compile(schedule); }));
  }
  for (auto& kernel : kernels) group.expect_right(*kernel.get(), group.random_inputs());
}

}  // namespace
}  // namespace fusile::cpu
