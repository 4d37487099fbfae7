#include <cmath>

#include "backend/gpu/schedules/stencil/stencil.h"
#include "gpu/cases.h"
#include "reference/dice.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

using enum ScalarOp;

class StencilKernels : public KernelTest {
 protected:
  void check_stencils(const std::vector<Case>& cases) const {
    for (const Case& test : cases) EXPECT_TRUE(is_stencil(test.kernel(target()))) << test.name;
    check(cases);
  }
};
INSTANTIATE_TEST_SUITE_P(, StencilKernels, kBackends, backend_name);

/// Small integers, whose sums are exact in any order.
void fill_with_integers(std::span<const reference::Tensor> inputs) {
  reference::Dice dice(3);
  for (const reference::Tensor& input : inputs) {
    reference::for_each_index(input.sizes,
                              [&](const reference::Numbers& index) { input.set(index, 1.0 * dice.between(-4, 4)); });
  }
}

Shape strides_of_image(const Shape& sizes, bool has_channels_last) {
  return has_channels_last ? dense_strides(sizes, std::array{1, 2, 0}) : contiguous_strides(sizes);
}

/// The padded image at each point of [channels, rows, columns, 3, 3].
ValueId windows_of(Case& test, ValueId image, int64_t stride) {
  const Shape pixels = test.graph[image].sizes;
  const Shape sizes{pixels[0], ceil_div(pixels[1], stride), ceil_div(pixels[2], stride), 3, 3};
  const Shape index = index_variables(Role::Dim, sizes);
  const ValueId padded = test.graph.zero_padded(test.graph.zero_padded(image, 1, 1), 2, 1);
  const Shape map{index[0], index[1] * stride + index[3], index[2] * stride + index[4]};
  return test.graph.cast(test.graph.view(padded, sizes, map), DType::Float32);
}

/// A 3x3 depthwise convolution, or else the gradient of its filters.
Case depthwise(DType dtype, const Shape& pixels, bool has_channels_last, int64_t stride, bool of_filters) {
  Case test{text(dtype, '[', join(pixels), "] by ", stride, ' ', has_channels_last, of_filters)};
  GraphBuilder& graph = test.graph;
  const ValueId windows =
      windows_of(test, test.input(dtype, pixels, strides_of_image(pixels, has_channels_last)), stride);
  const Shape sizes = graph[windows].sizes;
  const Shape index = index_variables(Role::Dim, sizes);
  const Shape results(sizes.begin(), sizes.begin() + 3);
  const ValueId other = of_filters
                            ? graph.view(test.input(dtype, results, strides_of_image(results, has_channels_last)),
                                         sizes, {index[0], index[1], index[2]})
                            : graph.view(test.input(dtype, {pixels[0], 3, 3}), sizes, {index[0], index[3], index[4]});
  const ValueId products = graph.apply(Mul, {windows, graph.cast(other, DType::Float32)});
  test.output(graph.cast(graph.reduce(Add, products, of_filters ? std::vector{1, 2} : std::vector{3, 4}), dtype));
  test.fill = fill_with_integers;
  return test;
}

TEST_P(StencilKernels, ConvolveInAnyLayout) {
  std::vector cases{depthwise(DType::BFloat16, {3, 8, 16}, false, 1, false),
                    depthwise(DType::Float16, {16, 7, 5}, true, 2, false),
                    depthwise(DType::Float32, {2, 9, 13}, false, 1, false)};
  cases.back().favourable = false;
  check_stencils(cases);
}

TEST_P(StencilKernels, TotalTheGradientsOfFilters) {
  check_stencils({depthwise(DType::BFloat16, {3, 13, 40}, false, 1, true),
                  depthwise(DType::Float32, {12, 21, 30}, true, 2, true)});
}

TEST_P(StencilKernels, TakeSymbolicImages) {
  const Expr rows = Expr::size(0, {1, 1 << 10}, 40);
  const Expr columns = Expr::size(1, {1, 1 << 10}, 40);
  std::vector cases{depthwise(DType::BFloat16, {2, rows, 4 * columns}, false, 1, false),
                    depthwise(DType::Float32, {8, rows, columns}, true, 1, true)};
  for (Case& test : cases) {
    test.symbols = {rows, columns};
    test.runs = {{9, 10}, {1, 1}, {2, 37}, {35, 2}};
  }
  check_stencils(cases);
}

TEST_P(StencilKernels, ShareTheWorkBeforeASpelledWindow) {
  std::vector<Case> cases;
  for (const int64_t width : {24, 19}) {
    Case& test = cases.emplace_back(Case{text("pooling of rows of ", width)});
    GraphBuilder& graph = test.graph;
    const ValueId x = graph.apply(Abs, {graph.cast(test.input(DType::BFloat16, {7, width}), DType::Float32)});
    const ValueId edge = graph.constant(width % 2 == 0 ? -HUGE_VAL : 0.0, DType::Float32, kGpu, {7, 1});
    const ValueId padded = graph.cat({edge, x, edge}, 1);
    const auto tap = [&](int64_t start) { return graph.slice(padded, 1, start, width); };
    test.output(graph.cast(graph.apply(Max, {graph.apply(Max, {tap(0), tap(1)}), tap(2)}), DType::BFloat16));
    test.output(graph.apply(Lt, {tap(0), tap(2)}));
  }
  check_stencils(cases);
}

TEST_P(StencilKernels, KeepTheRoundingsThatMatter) {
  std::vector<Case> cases;
  for (const double bound : {2.0, 0.3}) {
    Case& test = cases.emplace_back(Case{text("a window of at least ", bound)});
    GraphBuilder& graph = test.graph;
    const ValueId x = graph.cast(test.input(DType::BFloat16, {2, 6, 8}), DType::Float32);
    const ValueId windows =
        windows_of(test, graph.cast(graph.apply(Max, {x, test.constant(bound, x)}), DType::BFloat16), 1);
    test.output(graph.reduce(Min, graph.apply(Neg, {windows}), {3, 4}));
    test.output(graph.reduce(Add, windows, {3, 4}));
    test.fill = fill_with_integers;
  }
  check_stencils(cases);
}

TEST_P(StencilKernels, HoldSeveralShortRows) {
  Case in_place{"short rows in place"};
  const ValueId x = in_place.input(DType::Int32, {67, 3});
  in_place.overwrite(0, in_place.graph.apply(Sub, {x, in_place.spread(Add, x, {1})}));
  check_stencils({softmax(DType::BFloat16, {64, 5}, {1}), softmax(DType::Float32, {37, 6}, {1}), in_place});
}

TEST_P(StencilKernels, ReduceTensorsWhoseLayoutsCross) {
  Case test{"crossing"};
  const ValueId x = test.input(DType::Int32, {40, 70});
  const ValueId y = test.input(DType::Int32, {40, 70}, Shape{1, 40});
  test.output(test.graph.reduce(Add, test.graph.apply(Mul, {x, y}), {1}));
  test.output(test.graph.reduce(Max, y, {1}));
  Case turned{"short rows that are stored in another layout"};
  const ValueId rows = turned.input(DType::Int32, {3, 12, 18}, Shape{216, 1, 12});
  turned.output(turned.graph.apply(Sub, {rows, turned.spread(Max, rows, {0})}));
  check_stencils({test, turned});
}

}  // namespace
}  // namespace fusile::gpu
