#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "cpu/kernel_runner.h"
#include "reference/random_graph.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

using enum DType;
using enum ScalarOp;
using reference::Tensor;

const std::vector<DType> kDTypes{Bool, UInt8, Int8, Int16, Int32, Int64, Float16, BFloat16, Float32, Float64};
constexpr int64_t kLength = 203;

/// Keeps an integer divisor or shift count legal.
ValueId second_operand(TestGroup& group, ScalarOp op, ValueId value) {
  const DType dtype = group[value].dtype;
  const auto number = [&](int64_t fill) { return group.constant(fill, dtype, {}, {kLength}); };
  if (op == Shl || op == Shr) return group.apply(And, {value, number(8 * byte_size(dtype) - 1)});
  if ((op == Div || op == Rem) && is_integer(dtype)) return group.apply(Or, {value, number(1)});
  return value;
}

void expect_right_on_every_processor(const TestGroup& group) {
  reference::Dice dice(1);
  for (const CpuInfo& processor : processors()) {
    SCOPED_TRACE(processor.name);
    const auto kernel = group.compile(group.chosen(), processor);
    const std::vector<Tensor> inputs = group.random_inputs();
    for (int round = 0; round < 12; ++round) {
      for (const Tensor& input : inputs) reference::fill_randomly(input, dice);
      group.expect_right(*kernel, inputs);
    }
  }
}

class EveryDType : public testing::TestWithParam<DType> {};

TEST_P(EveryDType, Operations) {
  TestGroup group;
  const ValueId x = group.argument(GetParam(), {kLength});
  const ValueId y = group.argument(GetParam(), {kLength});
  std::vector<ValueId> outputs{group.apply(Select, {group.argument(Bool, {kLength}), x, y})};
  for (auto op = Neg; op <= kLastScalarOp; op = static_cast<ScalarOp>(static_cast<int>(op) + 1)) {
    if (!is_defined_on(op, GetParam())) continue;
    std::vector<ValueId> operands{x, second_operand(group, op, y), outputs[0]};
    operands.resize(info(op).arity);
    outputs.push_back(group.apply(op, operands));
  }
  group.store(outputs);
  expect_right_on_every_processor(group);
}

TEST_P(EveryDType, Casts) {
  TestGroup group;
  const ValueId x = group.argument(GetParam(), {kLength});
  std::vector<ValueId> outputs;
  for (const DType to : kDTypes) {
    if (to == GetParam()) continue;
    outputs.push_back(group.cast(x, to));
    if (byte_size(to) == byte_size(GetParam()) && to != Bool && GetParam() != Bool) {
      outputs.push_back(group.bitcast(x, to));
    }
  }
  group.store(outputs);
  expect_right_on_every_processor(group);
}

INSTANTIATE_TEST_SUITE_P(, EveryDType, testing::ValuesIn(kDTypes),
                         [](const auto& test) { return to_text(test.param); });

/// Every 16-bit float is widened, and every tie between two of them is rounded, as are the tie's neighbours.
TEST(HalfFloats, ConvertExactly) {
  constexpr int64_t kCount = 1 << 16;
  for (const DType half : {Float16, BFloat16}) {
    TestGroup group;
    const ValueId bits = group.cast(group.iota(index_variables(Role::Dim, {kCount})[0], {}, {kCount}), Int16);
    const ValueId wide = group.cast(group.bitcast(bits, half), Float32);
    std::vector<ValueId> outputs{wide};
    const int64_t tie = half == Float16 ? 1 << 12 : 1 << 15;
    for (const int64_t step : {tie - 1, tie, tie + 1}) {
      const ValueId moved = group.apply(Add, {group.bitcast(wide, Int32), group.constant(step, Int32, {}, {kCount})});
      outputs.push_back(group.cast(group.bitcast(moved, Float32), half));
    }
    group.store(outputs);
    for (const CpuInfo& processor : processors()) group.expect_right(*group.compile(group.chosen(), processor), {});
  }
}

TEST(Casts, OutOfRangeGiveWhatTheProcessorDoes) {
  TestGroup group;
  const ValueId x = group.argument(Float32, {3});
  group.store({group.cast(x, Int32), group.cast(x, Int64), group.cast(x, UInt8)});
  const std::vector<Tensor> inputs = group.random_inputs();
  inputs[0].set({0}, 1e30);
  inputs[0].set({1}, std::nan(""));
  inputs[0].set({2}, -1.0);
  const std::vector<Tensor> outputs = group.run(*group.compile(group.chosen()), inputs);
  EXPECT_EQ(outputs[0].get({0}), Scalar(int64_t{INT32_MIN}));
  EXPECT_EQ(outputs[1].get({1}), Scalar(int64_t{INT64_MIN}));
  EXPECT_EQ(outputs[2].get({2}), Scalar(int64_t{255}));
}

/// Runs every schedule with valid integers in the last input, and then with `bad` in its last element.
template <class Failure>
void expect_fault(const TestGroup& group, int64_t bad) {
  const std::vector<Tensor> inputs = group.random_inputs();
  for (const Schedule& schedule : group.schedules()) {
    const auto kernel = group.compile(schedule);
    for (int64_t i = 0; i < kLength; ++i) inputs.back().set({i}, 1 + i % 6);
    group.expect_right(*kernel, inputs);
    inputs.back().set({kLength - 1}, bad);
    EXPECT_THROW(group.run(*kernel, inputs), Failure);
  }
}

TEST(Faults, DivisionByZero) {
  TestGroup group;
  const ValueId dividend = group.argument(Int32, {kLength});
  group.store({group.apply(Div, {dividend, group.argument(Int32, {kLength})})});
  expect_fault<Error>(group, 0);
}

TEST(Faults, IndexOutOfRange) {
  TestGroup group;
  const ValueId table = group.argument(Float32, {7});
  group.store({group.gather(table, {group.argument(Int64, {kLength})}, {{0}, {0}, false})});
  expect_fault<IndexError>(group, 7);
}

}  // namespace
}  // namespace fusile::cpu
