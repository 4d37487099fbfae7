#include <gmock/gmock.h>

#include <atomic>
#include <numeric>
#include <set>
#include <thread>

#include "fusile/fusile.h"

namespace {

using namespace fusile;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr DType kF32 = DType::Float32;

TEST(Api, ViewsGathersAndProductsGiveTheRightElements) {
  Builder graph;
  const Tensor x = graph.input(kF32, {2, 3}, {1, 2});
  const Tensor at = graph.input(DType::Int64, {2});
  graph.output(concatenate({x.take(1, at), x.slice(-1, 0, 3, 2)}, 0).permute({1, 0}).reshape({8}));
  graph.output(matmul(x, x.permute({1, 0})) + x.mean({0, 1}));
  graph.output(elementwise("select", {x > 2.5, -x, 0}).min({1}).to(DType::Int32).broadcast({2, 2}));

  const std::vector<float> columns{1, 4, 2, 5, 3, 6};
  std::vector<int64_t> indices{2, 1};
  std::vector<float> picked(8);
  std::vector<float> product(4);
  std::vector<int32_t> least(4);
  const Executable from_text(graph.text());
  const auto run = [&] {
    from_text.run({columns.data(), indices.data()}, {picked.data(), product.data(), least.data()});
  };
  run();
  EXPECT_THAT(picked, ElementsAre(3, 6, 1, 4, 2, 5, 3, 6));
  EXPECT_THAT(product, ElementsAre(17.5, 35.5, 35.5, 80.5));
  EXPECT_THAT(least, ElementsAre(-3, -3, -6, -6));
  indices[0] = 3;
  EXPECT_THROW(run(), IndexError);
}

TEST(Api, WhatDependsOnWeightsAloneIsComputedByTheFirstRun) {
  Builder graph;
  const Tensor x = graph.input(kF32, {2});
  const Tensor weight = graph.weight(kF32, {2, 2});
  graph.output(x * matmul(weight, weight).sum({1}).reshape({2}));
  const Executable from_text(graph.text());
  std::vector<float> input{1, 2};
  std::vector<float> weights{1, 2, 3, 4};
  std::vector<float> output(2);
  from_text.run({input.data(), weights.data()}, {output.data()});
  EXPECT_THAT(output, ElementsAre(17, 74));
  input[0] = weights[0] = 2;
  from_text.run({input.data(), weights.data()}, {output.data()});
  EXPECT_THAT(output, ElementsAre(34, 74));
}

TEST(Api, AConvolutionRunsWithoutALibrary) {
  const Executable convolution(R"(fusile-graph 2
%0 = cpu f32[1, 2, 4] input 0 strides [8, 4, 1]
%1 = cpu f32[2, 1, 2] input 1 strides [2, 2, 1]
%2 = cpu f32[2] input 2 strides [1]
%3 = cpu f32[1, 2, 2] dot window [2] padding [1] dilation [2] groups 2 %0 %1 %2
output %3 in storage 0 strides [4, 2, 1] at 0)");
  const std::vector<float> image{1, 2, 3, 4, 5, 6, 7, 8};
  const std::vector<float> filters{1, 10, -1, 2};
  const std::vector<float> bias{0.5, 0};
  std::vector<float> output(4);
  convolution.run({image.data(), filters.data(), bias.data()}, {output.data()});
  EXPECT_THAT(output, ElementsAre(20.5, 42.5, 12, 10));
}

TEST(Api, AMapIsCheckedAtTheSizesOfEachRun) {
  const Executable last_four(R"(fusile-graph 1
size s0 in [1, 100] like 8
%0 = cpu f32[s0] input 0 strides [1]
%1 = cpu f32[4] view [s0 - 4 + d0] %0
output %1 in storage 0 strides [1] at 0)");
  const std::vector<float> input{1, 2, 3, 4, 5};
  std::vector<float> output(4);
  EXPECT_THAT([&] { last_four.run({input.data()}, {output.data()}, {3}); },
              ThrowsMessage<Error>(HasSubstr("leaves a dimension of s0")));
  last_four.run({input.data()}, {output.data()}, {5});
  EXPECT_THAT(output, ElementsAre(2, 3, 4, 5));
}

TEST(Api, OutputsThatOverlapAreRefused) {
  Builder graph;
  const Tensor x = graph.input(kF32, {4});
  graph.output(x + 1);
  graph.output(x * 2);
  std::vector<float> memory(10);
  EXPECT_THAT(
      [&] {
        Executable(graph).run({memory.data()}, {&memory[4], &memory[6]});
      },
      ThrowsMessage<Error>(HasSubstr("overlap")));
}

TEST(Api, EachOperationOnNarrowFloatsIsRounded) {
  Builder graph;
  const Tensor x = graph.input(kF32, {}).to(DType::BFloat16);
  graph.output((x + 1 - x).to(kF32));
  const float large = 256;
  float difference = -1;
  Executable(graph).run({&large}, {&difference});
  EXPECT_EQ(difference, 0);
}

/// Its two reductions cross, so it needs a temporary.
Executable centring() {
  Builder graph;
  const Tensor x = graph.input(kF32, {graph.size(512), 512});
  const Tensor centred = x - x.mean({0});
  graph.output(centred + centred.max({1}));
  return Executable(graph);
}

TEST(Api, UsesTheCallersMemoryAndThreads) {
  std::set<void*> held;
  int allocations = 0;
  int widest = 0;
  const Environment environment{.allocate =
                                    [&](Device, size_t bytes) {
                                      ++allocations;
                                      return *held.insert(operator new (bytes, std::align_val_t{64})).first;
                                    },
                                .release =
                                    [&](Device, void* memory) {
                                      EXPECT_EQ(held.erase(memory), 1);
                                      operator delete (memory, std::align_val_t{64});
                                    },
                                .threads = 3,
                                .parallel_for =
                                    [&](int count, const std::function<void(int)>& work) {
                                      widest = std::max(widest, count);
                                      for (int i = count - 1; i >= 0; --i) work(i);
                                    }};
  const std::vector<float> ones(512 * 512, 1);
  std::vector<float> result(ones.size(), 7);
  centring().run({ones.data()}, {result.data()}, {512}, environment);
  EXPECT_THAT(result, Each(0));
  EXPECT_GT(allocations, 0);
  EXPECT_TRUE(held.empty());
  EXPECT_EQ(widest, 3);
}

TEST(Api, ManyThreadsRunItAtAnySizeAndInPlace) {
  const Executable executable = centring();
  std::vector<std::jthread> callers;
  for (const int64_t rows : {0, 1, 256, 1024}) {
    callers.emplace_back([&executable, rows] {
      for (int round = 0; round < 5; ++round) {
        std::vector<float> data(rows * 512, 3);
        executable.run({data.data()}, {data.data()}, {rows});
        ASSERT_EQ(std::ranges::count(data, 0), data.size());
      }
    });
  }
}

TEST(Api, AMistakeIsNamed) {
  Builder graph;
  const Tensor x = graph.input(kF32, {2, 3});
  const Executable executable = centring();
  float data = 0;
  const std::vector<std::pair<std::function<void()>, std::string>> mistakes{
      {[&] { x + graph.input(kF32, {4}); }, "add of f32[2, 3] and f32[4]: [4] does not broadcast to [2, 3]"},
      {[&] { x* x.to(DType::Int32); }, "`to` must first"},
      {[&] { x.to(DType::Int8) + 0.5; }, "i8 cannot hold the number"},
      {[&] { x + Builder().input(kF32, {}); }, "different builders"},
      {[&] { elementwise("fast", {x}); }, "fast of f32[2, 3]: there is no such operation"},
      {[&] {
         elementwise("xor", {x, x});
       },
       "not defined on f32"},
      {[&] { x.sum({2}); }, "there is no dimension 2"},
      {[&] {
         x.permute({0, 0});
       },
       "named twice"},
      {[&] { x.reshape({5}); }, "another number of elements"},
      {[&] { x.slice(0, 0, 3); }, "past the end"},
      {[&] { graph.input(kF32, {graph.size(2)}).slice(0, 1, 4); }, "past the typical size"},
      {[&] { x.take(0, x); }, "do not fit"},
      {[&] { matmul(x, x); }, "inner sizes differ"},
      {[&] {
         graph.input(kF32, {2}, {1, 1});
       },
       "need 1 strides"},
      {[&] { executable.run({}, {&data}, {1}); }, "1 inputs and 1 outputs, but was given 0 and 1"},
      {[&] { executable.run({&data}, {&data}); }, "needs 1 sizes"},
      {[&] { executable.run({&data}, {&data}, {-1}); }, "must be at least 0"},
      {[&] { executable.run({&data}, {nullptr}, {1}); }, "output 0 is null"}};
  for (const auto& [mistake, message] : mistakes) EXPECT_THAT(mistake, ThrowsMessage<Error>(HasSubstr(message)));
}

}  // namespace
