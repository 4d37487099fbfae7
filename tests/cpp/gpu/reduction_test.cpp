#include "gpu/cases.h"

namespace fusile::gpu {
namespace {

using enum ScalarOp;

using ReductionKernels = KernelTest;
INSTANTIATE_TEST_SUITE_P(, ReductionKernels, kBackends, backend_name);

TEST_P(ReductionKernels, CombineEveryDtype) {
  // Siblings share a kernel, and so shared memory.
  Case test{"every combination"};
  for (const DType dtype : all_dtypes()) {
    if (is_half(dtype)) continue;
    const ValueId x = test.input(dtype, {2, 2100});
    for (const ScalarOp combine : dtype == DType::Bool ? std::vector{And, Or} : std::vector{Add, Min, Max}) {
      test.output(test.graph.reduce(combine, x, {1}));
    }
  }
  check({test}, Schedules::Chosen);
  check({plain_reduction(Mul, DType::Int64, {6, 20}, {1}), plain_reduction(Min, DType::Float64, {70, 4}, {0}),
         plain_reduction(Max, DType::Int8, {4, 300}, {1}), plain_reduction(And, DType::Bool, {40, 2}, {1})});
}

TEST_P(ReductionKernels, SumOverAnyAxes) {
  std::vector<Case> cases;
  for (const std::vector<int>& dims : {std::vector{0}, {1}, {2}, {0, 2}, {0, 1, 2}}) {
    cases.push_back(plain_reduction(Add, DType::Int32, {5, 12, 24}, dims));
  }
  cases.push_back(plain_reduction(Add, DType::Float32, {3, 5001}, {1}));
  cases.back().favourable = false;
  check(cases);
}

TEST_P(ReductionKernels, RunStagesOverHeldAndRereadRows) {
  check({softmax(DType::BFloat16, {19, 48}, {1}), softmax(DType::Float32, {2, 1031}, {1}),
         softmax(DType::Float16, {3, 37, 8}, {1})});
}

TEST_P(ReductionKernels, FindAnExtremeAndItsPositionInOneWalk) {
  std::vector<Case> cases;
  for (const int dim : {0, 1}) {
    Case& test = cases.emplace_back(Case{dim == 0 ? "columns" : "rows"});
    const Shape sizes = dim == 0 ? Shape{700, 8} : Shape{3, 1400};
    const ValueId x = test.input(DType::Int8, sizes);
    const ValueId position = test.graph.iota(index_variables(Role::Dim, sizes)[dim], kGpu, sizes);
    const ValueId matches = test.graph.apply(Eq, {x, test.spread(Max, x, {dim})});
    const ValueId nowhere = test.constant(identity_of(Min, DType::Int64), position);
    test.output(test.graph.reduce(Min, test.graph.apply(Select, {matches, position, nowhere}), {dim}));
  }
  check(cases);
}

TEST_P(ReductionKernels, TakeAnySymbolicSizes) {
  const Expr rows = Expr::size(0, {0, 1 << 20}, 9);
  const Expr columns = Expr::size(1, {0, 1 << 20}, 40);
  const Expr bounded = Expr::size(1, {0, 64}, 40);
  std::vector cases{plain_reduction(Add, DType::Int64, {rows, 4 * columns}, {1}),
                    softmax(DType::Float32, {rows, bounded}, {1})};
  for (Case& test : cases) test.runs = {{9, 40}, {1, 1}, {0, 3}, {3, 0}, {35, 64}};
  cases[0].symbols = {rows, columns};
  cases[0].runs.push_back({2, 999});
  cases[1].symbols = {rows, bounded};
  check(cases);
}

TEST_P(ReductionKernels, TakeEmptyAndMissingAxes) {
  check({plain_reduction(Add, DType::Int32, {5, 0}, {1}), plain_reduction(Add, DType::Int32, {0, 5}, {1}),
         plain_reduction(Add, DType::Int32, {8, 1}, {1}), plain_reduction(Max, DType::Int32, {1}, {0})});
}

TEST_P(ReductionKernels, OverwriteWhatTheyRead) {
  Case test{"rows in place, beside their totals"};
  const ValueId x = test.input(DType::Int32, {6, 200});
  test.overwrite(0, test.graph.apply(Sub, {x, test.spread(Add, x, {1})}));
  test.output(test.graph.reduce(Max, x, {1}));
  check({test});
}

TEST_P(ReductionKernels, CountWhatDoesNotVaryAlongTheRow) {
  Case test{"sum of a broadcast"};
  test.output(test.graph.reduce(Add, test.graph.broadcast(test.input(DType::Int32, {12, 1}), {12, 40}), {1}));
  check({test});
}

}  // namespace
}  // namespace fusile::gpu
