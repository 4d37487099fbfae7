#include <gtest/gtest.h>

#include "gpu/cases.h"
#include "reference/dice.h"
#include "support/text.h"
#include "testing/sample_schedules.h"

namespace fusile::gpu {
namespace {

using enum DType;
using enum ScalarOp;

void fill_with_small_integers(std::span<const reference::Tensor> inputs) {
  reference::Dice dice(0);
  for (const reference::Tensor& input : inputs)
    reference::for_each_index(input.sizes,
                              [&](const auto& index) { input.set(index, int64_t{dice.between(-99, 99)}); });
}

class TiledMatmulTest : public KernelTest {
 protected:
  /// Persistent schedules are among those that are checked.
  void check_rounded(const std::vector<Case>& cases) const {
    const auto is_persistent = [](const Schedule& each) { return each.knobs.at("pieces") > 0; };
    for (const Case& one : cases) {
      const std::vector<Schedule> all = sample_schedules(target(), one.kernel(target()));
      EXPECT_TRUE(GetParam() != Backend::Emulator || std::ranges::any_of(all, is_persistent)) << one.name;
    }
    check(cases);
  }
};

TEST_P(TiledMatmulTest, MultipliesEveryLayout) {
  std::vector<Case> cases;
  for (int layouts = 0; layouts < 4; ++layouts) {
    const Shape sizes = layouts % 3 == 0 ? Shape{72, 104, 72} : Shape{40, 72, 136};
    Case& one = cases.emplace_back(Case{text("layouts ", layouts)});
    one.output(product(one, layouts == 1 ? Float16 : BFloat16, sizes, layouts));
  }
  Case& odd = cases.emplace_back(Case{"odd sizes"});
  odd.output(product(odd, BFloat16, {35, 19, 21}, 1));
  Case& wide = cases.emplace_back(Case{"float32"});
  wide.output(product(wide, Float32, {36, 40, 44}, 2));
  check(cases);
}

TEST_P(TiledMatmulTest, MultipliesAtSymbolicSizes) {
  Case one{"symbolic"};
  for (int id = 0; id < 3; ++id) one.symbols.push_back(Expr::size(id, {0, 1000}, 40));
  one.runs = {{33, 70, 67}, {2, 40, 3}, {5, 3, 0}};
  one.output(product(one, BFloat16, one.symbols));
  check({one});
}

TEST_P(TiledMatmulTest, GatesTwoProductsOfOneFactor) {
  std::vector<Case> cases;
  for (const int shared : {0, 1}) {
    Case& one = cases.emplace_back(Case{text("side ", shared)});
    const Shape sizes{40, 48, 40};
    const ValueId common = factor(one, BFloat16, sizes, shared, true);
    std::vector<ValueId> both;
    while (both.size() < 2) {
      const ValueId own = factor(one, BFloat16, sizes, 1 - shared, shared == 0);
      both.push_back(shared == 0 ? product(one, common, own) : product(one, own, common));
    }
    const ValueId bias = one.graph.broadcast(one.input(Float32, {1, 48}), {40, 48});
    one.output(one.graph.apply(Fma, {both[0], one.graph.apply(Add, {both[1], bias}), one.input(Float32, {40, 48})}));
  }
  check(cases);
}

TEST_P(TiledMatmulTest, TotalsRowsOrColumns) {
  std::vector<Case> cases;
  for (const int dim : {0, 1}) {
    Case& one = cases.emplace_back(Case{text("along ", dim)});
    one.output(one.graph.reduce(dim == 0 ? Add : Min, product(one, BFloat16, {70, 100, 24 + 48 * dim}), {dim}));
  }
  check(cases);
}

TEST_P(TiledMatmulTest, MultipliesInTf32WhereThatIsAllowed) {
  std::vector<Case> cases;
  for (const int layouts : {0, 3}) {
    Case& one = cases.emplace_back(Case{text("layouts ", layouts)});
    const Shape sizes{40, 44, 36};
    const ValueId left = factor(one, Float32, sizes, 0, layouts != 0);
    one.output(one.graph.sum_of_products(left, factor(one, Float32, sizes, 1, layouts != 0), 2, false, true));
    one.fill = fill_with_small_integers;  // which TF32 holds exactly
  }
  check(cases);
}

ValueId rounded(Case& one, ValueId value) { return one.graph.cast(one.graph.cast(value, BFloat16), Float32); }

TEST_P(TiledMatmulTest, HoldsRoundedTilesOfEveryLayout) {
  std::vector<Case> cases;
  for (int layouts = 0; layouts < 4; ++layouts) {
    const DType dtype = layouts == 1 ? Float16 : BFloat16;
    Case& one = cases.emplace_back(Case{text("layouts ", layouts)});
    one.output(one.graph.cast(product(one, dtype, {72, 136, layouts % 3 == 0 ? 24 : 136}, layouts), dtype));
  }
  check_rounded(cases);
}

TEST_P(TiledMatmulTest, RoundsAfterABiasAndBeforeAResidual) {
  Case one{"symbolic"};
  for (int id = 0; id < 2; ++id) one.symbols.push_back(Expr::size(id, {0, 1000}, 40));
  one.symbols.push_back(Expr::size(2, {1, 1000}, 4));
  one.runs = {{70, 131, 2}, {3, 5, 33}, {0, 5, 1}};
  const Shape kept{one.symbols[0], one.symbols[1]};
  const auto along = [&](const Shape& sizes) { return one.graph.broadcast(one.input(Float32, sizes), kept); };
  const ValueId sums = product(one, BFloat16, {kept[0], kept[1], 8 * one.symbols[2]});
  const ValueId scaled = one.graph.apply(Mul, {sums, along({kept[0], 1})});
  const ValueId held = rounded(one, one.graph.apply(Add, {scaled, along({1, kept[1]})}));
  one.output(one.graph.apply(Fma, {held, along({kept[0], 1}), one.input(Float32, kept)}));
  check_rounded({one});
}

TEST_P(TiledMatmulTest, LoadsAResidualOnePieceAhead) {
  Case one{"residual"};
  const ValueId residual = one.graph.cast(one.input(BFloat16, {136, 200}), Float32);
  const ValueId held = rounded(one, product(one, BFloat16, {136, 200, 8}));
  one.output(one.graph.cast(one.graph.apply(Add, {held, residual}), BFloat16));
  one.fill = fill_with_small_integers;
  check_rounded({one});
}

TEST_P(TiledMatmulTest, HoldsSeveralProductsOfABatch) {
  std::vector<Case> cases;
  for (const bool runs_along_depth : {false, true}) {
    Case& one = cases.emplace_back(Case{runs_along_depth ? "along the depth" : "across it"});
    const Shape sizes{3, 24, 72, 16};
    const Shape at = index_variables(Role::Dim, sizes);
    const auto view = [&](const std::vector<int>& dims) {
      Shape own;
      Shape map;
      for (const int dim : dims) {
        own.push_back(sizes[dim]);
        map.push_back(at[dim]);
      }
      return one.graph.cast(one.graph.view(one.input(BFloat16, own), sizes, map), Float32);
    };
    const ValueId left = view({1, 0, 3});
    std::vector<ValueId> all;
    while (all.size() < (runs_along_depth ? 2 : 3)) {
      const ValueId right = view(runs_along_depth ? std::vector{0, 2, 3} : std::vector{0, 3, 2});
      all.push_back(rounded(one, one.graph.sum_of_products(left, right, 3)));
    }
    one.output(one.graph.apply(runs_along_depth ? Sub : Fma, all));
    one.fill = fill_with_small_integers;
  }
  check_rounded(cases);
}

INSTANTIATE_TEST_SUITE_P(, TiledMatmulTest, kBackends, backend_name);

}  // namespace
}  // namespace fusile::gpu
