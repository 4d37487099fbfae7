#include "runtime/variants.h"

#include <gmock/gmock.h>

#include <map>
#include <thread>

#include "backend/cpu/target.h"
#include "codegen/instance.h"
#include "graph/builder.h"
#include "lower.h"
#include "testing/forwarding_target.h"

namespace fusile {
namespace {

using testing::ElementsAre;

/// The CPU target, with a GPU's liking for 32-bit indices.
std::shared_ptr<const Target> narrowing_target(Device /*device*/) {
  TargetInfo machine = cpu::make_target()->info();
  machine.wide_alignment = 16;
  machine.narrows_indices = true;
  return std::make_shared<ForwardingTarget>(cpu::make_target(), machine);
}

/// The variants of a kernel that sums each row of a float32 matrix.
class RowSumVariants : public testing::Test {
 protected:
  RowSumVariants()
      : variants_(kernel_signature(make_kernel()), [this](auto&&...) { return ++compilations_, nullptr; }) {}

  std::vector<int64_t> sizes(int64_t rows, int64_t columns) const {
    return rows_id_ == 0 ? std::vector{rows, columns} : std::vector{columns, rows};
  }
  Assumptions observe(int64_t rows, int64_t columns, int input_offset = 0) {
    Assumptions assumptions;
    variants_.signature().observe(std::array<void*, 2>{&memory_[input_offset], memory_.data()}, sizes(rows, columns),
                                  assumptions);
    return assumptions;
  }
  const Variant& select(int64_t rows, int64_t columns) {
    return variants_.select(observe(rows, columns), sizes(rows, columns));
  }

  std::atomic<int> compilations_ = 0;
  int rows_id_ = 0;

 private:
  Bundle make_kernel() {
    const Shape shape{Expr::size(0, {.min = 2}, 8), Expr::size(1, {.min = 2}, 100)};
    GraphBuilder graph;
    const ValueId input = graph.input(0, DType::Float32, {}, shape, contiguous_strides(shape));
    graph.signature().outputs.push_back({graph.reduce(ScalarOp::Add, input, {1}), 0, {{1, 1}, 0}});
    const Plan plan = make_plan(std::move(graph).finish(), {narrowing_target});
    rows_id_ = std::get<Plan::KernelStep>(plan.steps.at(0)).sizes[0] == shape[0] ? 0 : 1;
    return plan.kernels.at(0);
  }

  alignas(16) std::array<float, 8> memory_{};
  Variants variants_;
};

TEST_F(RowSumVariants, AlignmentIsWideOrThatOfAnElement) {
  EXPECT_THAT(observe(8, 100, 4).alignments, ElementsAre(16, 16));
  EXPECT_THAT(observe(8, 100, 2).alignments, ElementsAre(4, 16));
}

TEST_F(RowSumVariants, IndicesAreNarrowOnlyWellBelowTheLimit) {
  EXPECT_TRUE(observe(1 << 15, 1 << 15).narrow_indices);
  EXPECT_FALSE(observe(1 << 16, (1 << 15) - 1).narrow_indices);
}

TEST_F(RowSumVariants, OnlyAReducedSizeHasAClass) {
  const Assumptions assumptions = observe(64, 100);
  EXPECT_EQ(assumptions.sizes[rows_id_], (Assumptions::Size{16, {.min = 2}}));
  EXPECT_EQ(assumptions.sizes[1 - rows_id_], (Assumptions::Size{4, {65, 128}}));
}

TEST_F(RowSumVariants, CallsWithEqualFactsShareAVariant) {
  EXPECT_EQ(&select(8, 100), &select(24, 108));
  EXPECT_EQ(compilations_, 1);
}

TEST_F(RowSumVariants, AGrowingLengthAlwaysGetsAVariantOfItsClass) {
  const Variant& first = select(8, 100);
  for (int64_t columns = 100; columns <= 4096; ++columns) {
    const Assumptions& assumptions = select(8, columns).assumptions;
    ASSERT_EQ(assumptions.sizes[1 - rows_id_].range, observe(8, columns).sizes[1 - rows_id_].range);
    ASSERT_THAT(assumptions.alignments, ElementsAre(16, 16));
    ASSERT_TRUE(assumptions.narrow_indices);
  }
  EXPECT_EQ(select(8, 4096).assumptions.sizes[1 - rows_id_].divisor, 16);
  EXPECT_LE(compilations_, Variants::kExactVariants + 2 * 5);
  EXPECT_EQ(&select(8, 100), &first);
}

TEST_F(RowSumVariants, ACallKeepsItsVariantHoweverManyFollow) {
  std::map<std::pair<int64_t, int64_t>, const Variant*> chosen;
  for (int round = 0; round < 2; ++round) {
    for (int64_t top = 32; top < int64_t{1} << 30; top *= 2) {
      for (const auto& call : {std::pair<int64_t, int64_t>(3, top), {16, top}, {3, top - 1}, {16, top - 2}})
        ASSERT_EQ(chosen.try_emplace(call, &select(call.first, call.second)).first->second,
                  &select(call.first, call.second));
    }
  }
  EXPECT_GT(compilations_, Variants::kAlignedVariants);
}

TEST_F(RowSumVariants, RacingThreadsCompileEachOnce) {
  {
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (const int64_t columns : {3, 30, 300}) select(8, columns);
      });
    }
  }
  EXPECT_EQ(compilations_, 3);
}

}  // namespace
}  // namespace fusile
