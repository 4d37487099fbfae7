// A stored model, with libfusile_runtime alone. write_sample.py shows what it computes.
#include "fusile/model.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <optional>
#include <thread>

namespace {

using namespace fusile;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr const char* kSample = FUSILE_TESTS_FOLDER "/model/version_1.fusile";
constexpr const char* kGpuSample = FUSILE_TESTS_FOLDER "/model/version_2_gpu.fusile";
constexpr int64_t kDepth = 32;
constexpr int64_t kWidth = 48;

std::vector<float> elements_of(const Array& given) {
  const Array array = given.device == Device() ? given : copy_to(Device(), given);
  const auto* first = static_cast<const float*>(array.data);
  return {first, first + array.sizes[0] * (array.sizes.size() > 1 ? array.sizes[1] : 1)};
}

/// Small integers, so that any order of summing is exact.
void expect_adding(const Model& model, int64_t rows, std::vector<float>& total, const Environment& environment = {}) {
  std::vector<float> x(rows * kDepth);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i * i % 11) - 4;
  std::vector<float> expected(rows * kWidth);
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    for (int64_t k = 0; k < kDepth; ++k)
      expected[i] += x[i / kWidth * kDepth + k] * static_cast<float>((k * kWidth + i % kWidth) * 7 % 5 - 2);
    expected[i] = std::max(expected[i], 0.0F);
    total[i % kWidth] += expected[i];
  }
  Array input{DType::Float32, {rows, kDepth}, x.data()};
  if (model.device() != Device() && rows % 2 == 0) input = copy_to(model.device(), input);
  EXPECT_EQ(elements_of(model.run("add", {input}, environment).at(0)), expected);
  EXPECT_EQ(elements_of(model.run("total", {}, environment).at(0)), total);
}

TEST(Model, RunsAtAnySizeAndKeepsItsState) {
  const Model best(kSample);
  for (const Model& model : {best, Model(kSample, best.target() == "avx512" ? "avx2" : "")}) {
    std::vector<float> total(kWidth, 1);
    for (const int64_t rows : {64, 1, 37, 1000}) expect_adding(model, rows, total);
    model.reset();
    EXPECT_THAT(elements_of(model.run("total", {}).at(0)), Each(1));
  }
}

TEST(Model, GivesEachThreadAStateOfItsOwn) {
  const Model model(kSample);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([own = model.fresh(), thread] {
      std::vector<float> total(kWidth, 1);
      for (int call = 0; call < 5; ++call) expect_adding(own, 990 + thread, total);
    });
  }
  threads.clear();
  EXPECT_THAT(elements_of(model.run("total", {}).at(0)), Each(1));
}

TEST(Model, BorrowsTheCallersMemoryForResultsThatOutliveItsEnvironment) {
  const Model model(kSample);
  int held = 0;
  std::vector<Array> results;
  {
    const Environment environment{
        .allocate = [&](Device, size_t bytes) { return ++held, std::aligned_alloc(64, (bytes + 63) / 64 * 64); },
        .release = [&](Device, void* memory) { --held, std::free(memory); }};
    std::vector<float> total(kWidth, 1);
    expect_adding(model, 500, total, environment);
    results = model.run("total", {}, environment);
  }
  EXPECT_EQ(held, 1);
  results.clear();
  EXPECT_EQ(held, 0);
}

TEST(Model, DescribesItself) {
  const Model model(kSample);
  EXPECT_THAT(model.programs(), ElementsAre("add", "total"));
  EXPECT_EQ(model.inputs("add").at(0).name, "x");
  EXPECT_THAT(model.inputs("add").at(0).sizes, ElementsAre(-1, kDepth));
  EXPECT_THAT(model.outputs("add").at(0).sizes, ElementsAre(-1, kWidth));
}

TEST(Model, NamesWhatIsWrong) {
  const Model model(kSample);
  float element = 0;
  const auto expect_error = [&](const std::string& program, const std::vector<Array>& inputs, const char* message) {
    EXPECT_THAT([&] { model.run(program, inputs); }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  expect_error("", {}, "name one of the model's programs. It has add, total");
  expect_error("add", {}, "'add' takes the inputs (x), but was given 0");
  expect_error("add", {{DType::Float32, {2, kDepth}}}, "'x' has no data");
  expect_error("add", {{DType::Float32, {-2, kDepth}, &element}}, "size 0 of 'x' is -2, but must be at least 1");
  expect_error("add", {{DType::Float32, {2, kDepth}, &element, {0}}}, "'x' has 2 sizes, but 1 strides");
  expect_error("add", {{static_cast<DType>(77), {2, kDepth}, &element}}, "but must have f32");
  EXPECT_THAT([] { Model("absent.fusile"); },
              ThrowsMessage<Error>(HasSubstr("cannot load absent.fusile: No such file")));
}

class ModelOnAGpu : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    try {
      model_.emplace(kGpuSample, "", GpuOptions{.cuda_graphs = GetParam()});
    } catch (const Error& error) {
      // The file itself must have been read.
      ASSERT_THAT(error.what(), testing::ContainsRegex("cannot load libc|starting the driver|but none for sm_"));
      GTEST_SKIP() << error.what();
    }
  }

  const Model& model() const { return model_.value(); }

 private:
  std::optional<Model> model_;
};

TEST_P(ModelOnAGpu, RunsAtAnySizeAndKeepsItsState) {
  EXPECT_EQ(model().device(), Device{Device::Kind::Cuda});
  std::vector<float> total(kWidth, 1);
  for (const int64_t rows : {64, 64, 64, 1, 37, 37, 37, 1000, 64, 64}) expect_adding(model(), rows, total);
  model().reset();
  EXPECT_THAT(elements_of(model().run("total", {}).at(0)), Each(1));
}

TEST_P(ModelOnAGpu, GivesEachThreadAStateOfItsOwn) {
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([own = model().fresh(), thread] {
      std::vector<float> total(kWidth, 1);
      for (int call = 0; call < 5; ++call) expect_adding(own, 990 + thread, total);
    });
  }
  threads.clear();
  EXPECT_THAT(elements_of(model().run("total", {}).at(0)), Each(1));
}

TEST_P(ModelOnAGpu, BorrowsTheCallersMemoryForResults) {
  std::vector<Array> lent;
  int releases = 0;
  const auto allocate = [&](Device device, size_t bytes) {
    std::vector<uint8_t> zeros(bytes);
    return lent.emplace_back(copy_to(device, {DType::UInt8, {std::ssize(zeros)}, zeros.data()})).data;
  };
  std::vector<float> total(kWidth, 1);
  expect_adding(model(), 500, total, {.allocate = allocate, .release = [&](Device, void*) { ++releases; }});
  EXPECT_EQ(lent.size(), 2);
  EXPECT_EQ(releases, 2);
}

TEST_P(ModelOnAGpu, RefusesAnAddressOfAnotherDevice) {
  std::vector<float> x(2 * kDepth);
  const Array on_cpu{DType::Float32, {2, kDepth}, x.data()};
  const auto expect_error = [&](Array input, Device named, const char* message) {
    input.device = named;
    EXPECT_THAT([&] { model().run("add", {input}); }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  expect_error(on_cpu, model().device(), "'x' is not in the memory of cuda:0");
  expect_error(copy_to(model().device(), on_cpu), Device(), "'x' is not in the memory of cpu");
  expect_error(on_cpu, {Device::Kind::Cuda, 7}, "'x' is on cuda:7, but the model is on cuda:0");
}

INSTANTIATE_TEST_SUITE_P(CudaGraphs, ModelOnAGpu, testing::Bool());

}  // namespace
