#include <gmock/gmock.h>

#include <set>

#include "fusile/fusile.h"
#include "runtime/gpu/library.h"

namespace {

using namespace fusile;

/// What a program that embeds Fusile would do with CUDA's runtime.
struct Driver {
  gpu::Library library{{"libcuda.so.1"}, ""};
  int (*init)(unsigned flags) = library["cuInit"];
  int (*retain_context)(void** context, int device) = library["cuDevicePrimaryCtxRetain"];
  int (*set_context)(void* context) = library["cuCtxSetCurrent"];
  int (*create_stream)(void** stream, unsigned flags) = library["cuStreamCreate"];
  int (*allocate)(void** memory, size_t bytes, void* stream) = library["cuMemAllocAsync"];
  int (*release)(void* memory, void* stream) = library["cuMemFreeAsync"];
  int (*copy)(void* to, const void* from, size_t bytes, void* stream) = library["cuMemcpyAsync"];
  int (*wait)(void* stream) = library["cuStreamSynchronize"];
};

class ApiOnAGpu : public testing::Test {
 protected:
  void SetUp() override {
    try {
      driver_.emplace();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    if (driver().init(0) != 0) GTEST_SKIP() << "there is no GPU";
    void* context = nullptr;
    ASSERT_EQ(driver().retain_context(&context, 0), 0);
    ASSERT_EQ(driver().set_context(context), 0);
  }

  const Driver& driver() const { return driver_.value(); }

  /// Its two reductions cross, so it needs a temporary.
  void expect_centring_in_place(const Environment& environment) const {
    constexpr int64_t kWidth = 512;
    Builder graph;
    const Tensor x = graph.input(DType::Float32, {graph.size(1024), kWidth});
    const Tensor centred = x - x.mean({0});
    graph.output(centred + centred.max({1}));
    const Executable executable(graph, {Device::Kind::Cuda});

    for (const int64_t rows : {1024, 2}) {
      std::vector<float> data;
      std::vector<float> expected;
      for (int64_t row = 0; row < rows; ++row) {
        data.insert(data.end(), kWidth, row % 2 == 0 ? 3 : 5);
        expected.insert(expected.end(), kWidth, row % 2 == 0 ? -2 : 2);
      }
      const size_t bytes = data.size() * sizeof(float);
      void* memory = nullptr;
      ASSERT_EQ(driver().allocate(&memory, bytes, environment.stream), 0);
      ASSERT_EQ(driver().copy(memory, data.data(), bytes, environment.stream), 0);
      executable.run({memory}, {memory}, {rows}, environment);
      ASSERT_EQ(driver().copy(data.data(), memory, bytes, environment.stream), 0);
      ASSERT_EQ(driver().release(memory, environment.stream), 0);
      ASSERT_EQ(driver().wait(environment.stream), 0);
      EXPECT_EQ(data, expected);
    }
  }

 private:
  std::optional<Driver> driver_;
};

TEST_F(ApiOnAGpu, RunsWithTheDefaults) { expect_centring_in_place({}); }

TEST_F(ApiOnAGpu, UsesTheCallersMemoryAndStream) {
  constexpr unsigned kNonBlocking = 1;
  Environment environment;
  ASSERT_EQ(driver().create_stream(&environment.stream, kNonBlocking), 0);
  std::set<void*> held;
  int allocations = 0;
  environment.allocate = [&](Device, size_t bytes) {
    void* memory = nullptr;
    EXPECT_EQ(driver().allocate(&memory, bytes, environment.stream), 0);
    ++allocations;
    return *held.insert(memory).first;
  };
  environment.release = [&](Device, void* memory) {
    EXPECT_EQ(held.erase(memory), 1);
    EXPECT_EQ(driver().release(memory, environment.stream), 0);
  };
  expect_centring_in_place(environment);
  EXPECT_GT(allocations, 0);
  EXPECT_TRUE(held.empty());
}

}  // namespace
