#include "passes/product_cost.h"

#include <gtest/gtest.h>

#include "backend/gpu/gpu_info.h"
#include "graph/builder.h"
#include "graph/dot.h"

namespace fusile {
namespace {

using enum ScalarOp;

constexpr Device kGpu{Device::Kind::Cuda, 0};
constexpr gpu::GpuInfo kH100{.architecture = 90,
                             .multiprocessors = 132,
                             .threads_per_multiprocessor = 2048,
                             .cycles_per_second = 1.98e9,
                             .bytes_per_second = 3.35e12};

class ProductCostTest : public testing::Test {
 protected:
  ValueId input(const Shape& sizes) {
    return out.add({op::Input{inputs_++, contiguous_strides(sizes)}, DType::BFloat16, kGpu, sizes});
  }
  ValueId product(ValueId left, int64_t columns) {
    const Shape sizes{out[left].sizes[0], columns};
    const ValueId right = input({out[left].sizes[1], columns});
    op::Dot dot;
    dot.fallback = {std::make_shared<PlainLibrary>(),
                    {contiguous_strides(out[left].sizes), contiguous_strides(out[right].sizes)},
                    contiguous_strides(sizes)};
    return out.add({dot, DType::BFloat16, kGpu, sizes, {left, right}});
  }
  ValueId widened(ValueId value) { return out.cast(value, DType::Float32); }

  bool is_generated(ValueId dot, const std::vector<ValueId>& outputs) const {
    Graph graph = out.graph();
    for (const ValueId value : outputs)
      graph.signature.outputs.push_back(
          GraphSignature::Output{value, value, {.strides = contiguous_strides(graph[value].sizes)}});
    return is_faster_with_epilogue(graph, dot, EpilogueFinder(graph), gpu::describe(kH100));
  }

  GraphBuilder out;

 private:
  struct PlainLibrary : DotLibrary {
    Habits habits(const Graph&, const Node&) const override { return {}; }
    op::Call call(const Graph&, const Node&) const override { return {}; }
    std::optional<op::Call> packing(const Graph&, const Node&) const override { return {}; }
  };
  int inputs_ = 0;
};

TEST_F(ProductCostTest, AnActivationPaysForAShallowProductButNotForADeepOne) {
  for (const int64_t depth : {96, 768, 8192}) {
    const ValueId dot = product(input({16384, depth}), 3072);
    EXPECT_EQ(is_generated(dot, {out.apply(Tanh, {widened(dot)})}), depth < 8192) << depth;
    EXPECT_FALSE(is_generated(dot, {dot})) << depth;
  }
}

TEST_F(ProductCostTest, WideningIsNoEpilogueAndLoadsCountAgainstOne) {
  const ValueId dot = product(input({16384, 1024}), 2816);
  EXPECT_FALSE(is_generated(dot, {widened(dot)}));
  const ValueId slope =
      out.apply(Mul, {out.apply(Tanh, {widened(input(out[dot].sizes))}), widened(input(out[dot].sizes))});
  EXPECT_FALSE(is_generated(dot, {out.cast(out.apply(Mul, {widened(dot), slope}), DType::BFloat16)}));
}

TEST_F(ProductCostTest, RandomNumbersTakeTooLongToCompileInAnEpilogue) {
  const ValueId dot = product(input({16384, 96}), 3072);
  const ValueId word =
      out.cast(out.iota(index_variables(Role::Dim, out[dot].sizes)[1], kGpu, out[dot].sizes), DType::Int32);
  for (const ValueId bits : {out.apply(Xor, {word, word}), out.apply(Threefry, {word, word, word})}) {
    const ValueId mask = out.apply(Lt, {bits, word});
    const ValueId dropped = out.apply(Select, {mask, dot, out.constant(0.0, DType::BFloat16, kGpu, out[dot].sizes)});
    EXPECT_EQ(is_generated(dot, {dropped}), out[bits].applies(Xor));
    EXPECT_EQ(is_generated(dot, {dropped, mask}), out[bits].applies(Xor));
  }
}

TEST_F(ProductCostTest, TheLibraryKeepsOddRowsAndTooFewTiles) {
  for (const Shape& sizes : {Shape{16384, 99, 512}, {16384, 96, 515}, {256, 1024, 256}}) {
    const ValueId dot = product(input({sizes[0], sizes[1]}), sizes[2].hint());
    EXPECT_FALSE(is_generated(dot, {out.apply(Tanh, {widened(dot)})}));
  }
}

TEST_F(ProductCostTest, TotalsSpareTheProductUnlessItIsReadAgain) {
  const ValueId dot = product(input({65536, 64}), 2048);
  const ValueId largest = out.reduce(Max, widened(dot), {1});
  EXPECT_TRUE(is_generated(dot, {largest}));
  EXPECT_FALSE(is_generated(dot, {out.apply(Sub, {widened(dot), out.broadcast(largest, out[dot].sizes)})}));
}

TEST_F(ProductCostTest, TotalsThatNoKernelCouldMakeAreNoEpilogue) {
  const ValueId dot = product(input({65536, 64}), 65536);
  EXPECT_FALSE(is_generated(dot, {out.reduce(Min, widened(dot), {0}), out.reduce(Min, widened(dot), {1})}));
  EXPECT_FALSE(is_generated(dot, {out.reduce(Min, widened(dot), {1}), out.reduce(Max, widened(dot), {1})}));
  const ValueId other = product(input({65536, 64}), 65536);
  const ValueId total = out.reduce(Add, out.apply(Mul, {widened(dot), widened(other)}), {1});
  EXPECT_FALSE(is_generated(dot, {total}) || is_generated(other, {total}));
}

TEST_F(ProductCostTest, TheLibraryKeepsABroadcastFactorAndALongEpilogue) {
  const ValueId repeated = product(out.broadcast(input({1, 256}), {65536, 256}), 1024);
  EXPECT_FALSE(is_generated(repeated, {out.apply(Tanh, {widened(repeated)})}));
  const ValueId dot = product(input({65536, 256}), 1024);
  ValueId result = widened(dot);
  for (int round = 0; round < 16; ++round) result = out.apply(Sin, {result});
  EXPECT_FALSE(is_generated(dot, {result}));
}

TEST_F(ProductCostTest, TheShallowerOfTwoProductsTakesTheirSum) {
  const ValueId shallow = product(input({16384, 16}), 2048);
  const ValueId deep = product(input({16384, 256}), 2048);
  const ValueId sum = out.apply(Add, {widened(shallow), widened(deep)});
  EXPECT_TRUE(is_generated(shallow, {sum}));
  EXPECT_FALSE(is_generated(deep, {sum}));
}

TEST_F(ProductCostTest, ProductsOfOneFactorShareTheirGate) {
  const ValueId x = input({16384, 1024});
  const ValueId gate = product(x, 2816);
  const ValueId up = product(x, 2816);
  const ValueId gated = out.apply(Mul, {widened(gate), widened(up)});
  EXPECT_TRUE(is_generated(gate, {gated}));
  EXPECT_TRUE(is_generated(up, {gated}));
}

}  // namespace
}  // namespace fusile
