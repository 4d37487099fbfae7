#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "backend/cpu/schedules/matmul/blocking.h"
#include "cpu/kernel_runner.h"
#include "reference/dice.h"
#include "runtime/cpu/kernel.h"
#include "support/text.h"

namespace fusile::cpu {
namespace {

using enum DType;
using testing::HasSubstr;

/// How a factor of [positions, depth] lies.
enum class Layout : uint8_t { Along, Across, Panels };

ValueId factor(TestGroup& group, DType dtype, Layout layout, const Shape& sizes, int own) {
  const Shape at = index_variables(Role::Dim, sizes);
  if (layout == Layout::Along)
    return group.view(group.argument(dtype, {sizes[own], sizes[2]}), sizes, {at[own], at[2]});
  if (layout == Layout::Across)
    return group.view(group.argument(dtype, {sizes[2], sizes[own]}), sizes, {at[2], at[own]});
  const int word = 4 / byte_size(dtype);
  return group.view(group.argument(dtype, {ceil_div(sizes[own], 32), ceil_div(sizes[2], word), 32, word}), sizes,
                    {floor_div(at[own], 32), floor_div(at[2], word), mod(at[own], 32), mod(at[2], word)});
}

using DTypes = std::pair<DType, DType>;

/// The sizes are rows, columns and depth.
void store_product(TestGroup& group, const DTypes& dtypes, const Shape& sizes, Layout left = Layout::Along,
                   Layout right = Layout::Along) {
  const DType wide = is_float(dtypes.first) ? Float32 : Int32;
  const ValueId rows = group.cast(factor(group, dtypes.first, left, sizes, 0), wide);
  group.store({group.sum_of_products(rows, group.cast(factor(group, dtypes.second, right, sizes, 1), wide), 2)});
}

class EveryAtom : public testing::TestWithParam<DTypes> {
 protected:
  /// Each sample meets one of the cases, in turn.
  static void expect_right(const TestGroup& group, size_t turn, const reference::Numbers& symbols = {}) {
    const std::vector<Schedule> schedules = group.schedules();
    const std::vector<reference::Tensor> inputs = group.random_inputs(symbols);
    reference::Dice dice(turn);
    for (const reference::Tensor& input : inputs) {
      reference::for_each_index(
          input.sizes, [&](const reference::Numbers& index) { input.set(index, int64_t{dice.between(-128, 127)}); });
    }
    const std::vector<reference::Values> expected = group.expected(inputs, symbols);
    for (size_t i = turn % 7; i < schedules.size(); i += 7) {
      if (schedules[i].kind != Matmul::kind) continue;
      EXPECT_EQ(reference::mismatch(expected[0], group.run(*group.compile(schedules[i]), inputs, symbols)[0]), "")
          << to_text(schedules[i]) << " in case " << turn;
    }
  }
};

TEST_P(EveryAtom, MultipliesEveryLayout) {
  size_t turn = 0;
  for (const Shape& sizes : {Shape{32, 64, 128}, Shape{35, 19, 71}}) {
    for (const Layout left : {Layout::Along, Layout::Across}) {
      for (const Layout right : {Layout::Along, Layout::Across, Layout::Panels}) {
        TestGroup group;
        store_product(group, GetParam(), sizes, left, right);
        expect_right(group, turn++);
      }
    }
  }
}

TEST_P(EveryAtom, MultipliesAtSymbolicSizes) {
  TestGroup group;
  store_product(group, GetParam(), {group.symbol(40), group.symbol(40), group.symbol(70)});
  size_t turn = 0;
  for (const reference::Numbers& sizes : {reference::Numbers{33, 17, 131}, {2, 40, 3}, {5, 3, 0}})
    expect_right(group, turn++, sizes);
}

INSTANTIATE_TEST_SUITE_P(Matmul, EveryAtom,
                         testing::Values(DTypes{BFloat16, BFloat16}, DTypes{Int8, Int8}, DTypes{UInt8, Int8}));

TEST(Matmul, TakesTheFastestInstructionThatTheProcessorHas) {
  const auto source = [](const DTypes& dtypes, const std::string& features) {
    TestGroup group;
    store_product(group, dtypes, {128, 256, 512});
    const auto target = make_target({"x86-64", "+avx,+avx2,+fma" + features});
    return target->compile(group.kernel(), target->choose(group.kernel())).source;
  };
  const std::string avx512 = ",+avx512f,+avx512bw,+avx512vl,+avx512bf16,+avx512vnni";
  const std::string amx = avx512 + ",+amx-tile,+amx-bf16,+amx-int8";
  EXPECT_THAT(source({BFloat16, BFloat16}, ""), HasSubstr("llvm.fma"));
  EXPECT_THAT(source({BFloat16, BFloat16}, avx512), HasSubstr("dpbf16ps.512"));
  EXPECT_THAT(source({BFloat16, BFloat16}, amx), HasSubstr("tdpbf16ps"));
  EXPECT_THAT(source({Float16, Float16}, amx), HasSubstr("llvm.fma"));
  EXPECT_THAT(source({Int8, Int8}, ""), HasSubstr("pmadd.wd"));
  EXPECT_THAT(source({Int8, Int8}, avx512), HasSubstr("vpdpbusd.512"));
  EXPECT_THAT(source({Int8, Int8}, amx), HasSubstr("tdpbssd"));
}

TEST(Matmul, TilesReadPanelsInPlaceThoughTheLastIsShort) {
  TestGroup group;
  store_product(group, {BFloat16, BFloat16}, {64, 77, 128}, Layout::Along, Layout::Panels);
  const Schedule schedule = make_target({"x86-64", "+avx,+avx2,+fma,+avx512f,+amx-bf16"})->choose(group.kernel());
  EXPECT_EQ(decode<Matmul>(schedule).shared, Matmul::kInPlace);
  const std::vector<reference::Tensor> inputs = group.random_inputs({});
  EXPECT_EQ(reference::mismatch(group.expected(inputs, {})[0], group.run(*group.compile(schedule), inputs, {})[0]), "");
}

/// The most that one thread multiplies, and the most that one reads of the factors, for a step of the depth.
std::pair<int64_t, int64_t> heaviest_share(const Blocking& blocking, int threads) {
  const Shape grid = blocking.grid();
  const int64_t tasks = element_count(grid).hint();
  std::pair<int64_t, int64_t> most;
  for (int share = 0; share < threads; ++share) {
    std::array<std::map<int64_t, int64_t>, 2> read;
    int64_t products = 0;
    for (int64_t task = first_task_of(share, threads, tasks); task < first_task_of(share + 1, threads, tasks); ++task) {
      const auto [rows, columns] = blocking.spans_at(unflatten_index(task, grid));
      products +=
          (read[0][rows.first.hint()] = rows.used.hint()) * (read[1][columns.first.hint()] = columns.used.hint());
    }
    int64_t lines = 0;
    for (const auto& blocks : read) {
      for (const auto& [first, used] : blocks) lines += used;
    }
    most = {std::max(most.first, products), std::max(most.second, lines)};
  }
  return most;
}

TEST(Matmul, SharesWorkAndReadingAmongAnyNumberOfCores) {
  for (const int cores : {1, 2, 3, 8, 16, 48, 128}) {
    for (const Shape& sizes :
         {Shape{128, 3072, 768}, {512, 768, 3072}, {4096, 4096, 4096}, {25088, 96, 384}, {1000, 1100, 500}}) {
      TestGroup group;
      store_product(group, {Float32, Float32}, sizes);
      const CpuInfo cpu{"x86-64", "+avx,+avx2,+fma,+avx512f", cores, 1 << 20};
      const Gemm gemm = find_gemm(group.kernel().body()).value();
      const auto how = decode<Matmul>(make_target(cpu)->choose(group.kernel()));
      const auto [products, lines] = heaviest_share(Blocking(gemm, how, cpu), cores);
      SCOPED_TRACE(text(join(sizes), " on ", cores, " cores: ", to_text(encode(how))));

      const auto [rows, columns] = std::pair<double, double>(sizes[0].hint(), sizes[1].hint());
      const double fair = rows * columns / cores;
      EXPECT_LE(static_cast<double>(products), 1.25 * fair);
      // A square of the result needs the fewest rows and columns, if one fits.
      const double side = std::min({std::sqrt(fair), rows, columns});
      // What else a thread reads must take a small part of the time that it multiplies for.
      constexpr double kProductsPerRead = 256;
      EXPECT_LE(static_cast<double>(lines), 2 * (side + fair / side) + fair / kProductsPerRead);
    }
  }
}

}  // namespace
}  // namespace fusile::cpu
