// Rows that are peeled, stashed, or shared by a cluster.
#include <algorithm>

#include "backend/gpu/schedules/reduction/reduction.h"
#include "gpu/cases.h"
#include "support/text.h"
#include "testing/sample_schedules.h"

namespace fusile::gpu {
namespace {

using enum ScalarOp;

class LongRows : public KernelTest {
 protected:
  bool offers_clusters() const {
    const Case test = softmax(DType::Float32, {2, 64}, {1});
    return std::ranges::any_of(sample_schedules(target(), test.kernel(target())),
                               [](const Schedule& schedule) { return schedule.knobs.at("cluster") > 1; });
  }
};
INSTANTIATE_TEST_SUITE_P(, LongRows, kBackends, backend_name);

Schedule along(Reduction how) {
  how.split = std::max(how.split, 1);
  return encode(how);
}

/// Integers, so that an element that is missed or taken twice always shows.
Case centred(const Expr& rows, const Expr& columns, const Expr& pitch) {
  Case test{text("centred rows of ", columns, ", ", pitch, " apart")};
  const ValueId x = test.input(DType::Int32, {rows, columns}, Shape{pitch, 1});
  const ValueId weights = test.graph.broadcast(test.input(DType::Int32, {columns}), {rows, columns});
  const ValueId shifted = test.graph.apply(Sub, {x, test.spread(Add, x, {1})});
  test.output(test.graph.apply(Mul, {shifted, weights}));
  test.output(test.graph.reduce(Max, shifted, {1}));
  return test;
}

TEST_P(LongRows, PeelEveryLengthAtEveryStart) {
  const Expr rows = Expr::size(0, {0, 1 << 20}, 9);
  const Expr columns = Expr::size(1, {0, 48}, 40);
  Case test = centred(rows, columns, columns);
  test.symbols = {rows, columns};
  test.runs = {{0, 5}};
  for (int64_t length = 0; length <= 48; ++length) test.runs.push_back({9, length});
  check({test}, {along({.lanes = 8, .team = 4, .teams = 8, .unroll = 2, .peel = true}),
                 along({.lanes = 4, .team = 2, .teams = 2, .unroll = 1, .split = 3, .peel = true}),
                 along({.lanes = 4, .team = 2, .teams = 4, .unroll = 2, .peel = true, .stash = true})});
}

TEST_P(LongRows, PeelOperandsThatDisagree) {
  Case in_place{"odd rows in place"};
  const ValueId x = in_place.input(DType::Int32, {7, 3, 15});
  in_place.overwrite(0, in_place.graph.apply(Sub, {x, in_place.spread(Add, x, {1, 2})}));
  check({centred(11, 40, 43), centred(5, 37, 40), centred(9, 3, 3), in_place,
         plain_reduction(Add, DType::Int32, {3, 5, 21}, {0, 2})},
        {along({.lanes = 4, .team = 8, .teams = 4, .unroll = 1, .peel = true})});
}

TEST_P(LongRows, StayInSharedMemory) {
  check({softmax(DType::BFloat16, {3, 1032}, {1}), centred(5, 600, 600)},
        {along({.lanes = 8, .team = 16, .teams = 2, .unroll = 2, .stash = true})});
  // More than a kernel may declare.
  check({softmax(DType::Float32, {2, 13001}, {1})},
        {along({.lanes = 4, .team = 64, .teams = 1, .unroll = 3, .peel = true, .stash = true})});
}

TEST_P(LongRows, SpreadOverACluster) {
  if (!offers_clusters()) GTEST_SKIP() << "the device has no clusters";
  check({softmax(DType::BFloat16, {3, 1031}, {1}), centred(5, 601, 601)},
        {along({.lanes = 4, .team = 64, .teams = 1, .unroll = 1, .peel = true, .cluster = 8}),
         along({.lanes = 1, .team = 32, .teams = 2, .unroll = 2, .cluster = 2}),
         along({.lanes = 8, .team = 8, .teams = 4, .unroll = 2, .peel = true, .cluster = 4, .stash = true})});
}

TEST_P(LongRows, AreHeldAsTheTunerOffers) {
  const Case test = centred(2, 40003, 40003);
  const Bundle kernel = test.kernel(target());
  std::vector<Schedule> offers = target().neighbours(kernel, target().choose(kernel));
  std::erase_if(offers,
                [](const Schedule& offer) { return offer.knobs.at("cluster") == 1 && offer.knobs.at("stash") == 0; });
  EXPECT_TRUE(!offers.empty() || !offers_clusters());
  check({test}, offers);
}

TEST_P(LongRows, TotalTheirColumnsToo) {
  Case test = centred(37, 75, 75);
  test.output(test.graph.reduce(Add, test.outputs[0].value, {0}));
  ASSERT_TRUE(test.kernel(target()).body().totals_columns());
  std::vector schedules{
      along({.lanes = 4, .team = 16, .teams = 2, .unroll = 2, .blocks = 2, .peel = true}),
      along({.lanes = 8, .team = 4, .teams = 8, .unroll = 1, .blocks = 5, .peel = true, .stash = true})};
  if (offers_clusters()) {
    schedules.push_back(
        along({.lanes = 4, .team = 8, .teams = 4, .unroll = 1, .blocks = 3, .peel = true, .cluster = 4}));
  }
  check({test}, schedules);
}

}  // namespace
}  // namespace fusile::gpu
