#include <cmath>

#include "gpu/cases.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

using enum ScalarOp;

using PointwiseKernels = KernelTest;
INSTANTIATE_TEST_SUITE_P(, PointwiseKernels, kBackends, backend_name);

TEST_P(PointwiseKernels, ComputeEveryOperationOnEveryDtype) {
  std::vector<Case> cases;
  for (const DType dtype : all_dtypes()) cases.push_back(every_operation(dtype));
  check(cases, Schedules::Chosen);
}

TEST_P(PointwiseKernels, ConvertBetweenAllDtypes) {
  std::vector<Case> cases;
  for (const DType dtype : all_dtypes()) cases.push_back(every_conversion(dtype));
  check(cases);
}

TEST_P(PointwiseKernels, RoundEverySixteenBitFloatAndItsNeighbours) {
  std::vector<Case> cases;
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    Case& test = cases.emplace_back(Case{text("rounding to ", dtype)});
    const ValueId bits =
        test.graph.cast(test.graph.iota(index_variables(Role::Dim, {65536})[0], kGpu, {65536}), DType::Int16);
    const ValueId x = test.graph.cast(test.graph.bitcast(bits, dtype), DType::Float32);
    // Times 1.5, half of all values become ties.
    test.output(test.graph.cast(test.graph.apply(Mul, {x, test.constant(1.5, x)}), dtype));
  }
  check(cases, Schedules::Chosen);
}

TEST_P(PointwiseKernels, SpellExtremeConstants) {
  Case test{"constants"};
  const ValueId condition = test.input(DType::Bool, {16});
  const auto add = [&](Scalar value, DType dtype) {
    const auto constant = [&](Scalar scalar) { return test.graph.constant(scalar, dtype, kGpu, {16}); };
    test.output(test.graph.apply(Select, {condition, constant(value), constant(int64_t{1})}));
  };
  for (const DType dtype : all_dtypes()) {
    if (is_integer(dtype)) add(identity_of(Max, dtype), dtype);
    if (!is_float(dtype)) continue;
    for (const double value : {-0.0, 0.1, 1e-42, 5e-324, -HUGE_VAL, std::nan("")}) add(value, dtype);
  }
  check({test}, Schedules::Chosen);
}

TEST_P(PointwiseKernels, BroadcastAtAnyWidthAndAlignment) {
  std::vector<Case> cases;
  for (const int64_t width : {3, 64, 101}) {
    cases.push_back(scale_and_shift(DType::BFloat16, 37, width));
    cases.push_back(scale_and_shift(DType::Float32, 37, width));
    cases.back().favourable = false;
  }
  check(cases);
}

TEST_P(PointwiseKernels, TakeAnySymbolicSizes) {
  const Expr rows = Expr::size(0, {0, 1 << 20}, 30);
  const Expr columns = Expr::size(1, {0, 1 << 20}, 50);
  Case test = scale_and_shift(DType::Float16, rows, columns);
  test.symbols = {rows, columns};
  test.runs = {{30, 50}, {1, 1}, {7, 1}, {0, 5}, {5, 0}, {3, 1001}, {16, 64}};
  check({test});
}

TEST_P(PointwiseKernels, TakeNoAxesEmptyAxesAndManyAxes) {
  Case scalar{"no axes, in place"};
  const ValueId x = scalar.input(DType::Int32, {});
  scalar.overwrite(0, scalar.graph.apply(Add, {x, x}));

  Case permuted{"eight axes"};
  permuted.output(
      permuted.graph.permute(permuted.input(DType::Int16, {2, 3, 2, 3, 2, 2, 3, 2}), {6, 0, 7, 2, 4, 1, 5, 3}));
  check({scalar, permuted, scale_and_shift(DType::Float32, 0, 5)});
}

TEST_P(PointwiseKernels, ReadOnlyWhatGuardsAllow) {
  std::vector<Case> cases;
  for (const int64_t width : {5, 16}) {
    Case& test = cases.emplace_back(Case{text("cat of width ", width)});
    const ValueId left = test.input(DType::BFloat16, {9, width});
    const ValueId right = test.input(DType::BFloat16, {9, 24});
    test.output(test.graph.cat({left, test.graph.constant(7.0, DType::BFloat16, kGpu, {9, 3}), right}, 1));
  }
  check(cases);
}

TEST_P(PointwiseKernels, GatherRows) { check({embedding(11, 40, 32), embedding(11, 40, 7)}); }

TEST_P(PointwiseKernels, KeepToTheirColumns) {
  const Expr batch = Expr::size(0, {0, 1 << 10}, 3);
  const Expr pixels = Expr::size(1, {0, 1 << 10}, 21);
  Case symbolic = scale_by_group(batch, pixels);
  symbolic.symbols = {batch, pixels};
  symbolic.runs = {{3, 21}, {1, 1}, {0, 5}, {2, 0}, {2, 2}, {5, 16}};
  check({scale_by_group(3, 22), symbolic});
}

}  // namespace
}  // namespace fusile::gpu
