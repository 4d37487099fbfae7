// GPUs that differ from those at hand.
#include <gmock/gmock.h>

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/nvidia/nvrtc.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

using testing::HasSubstr;

TEST(Devices, OneThatIsNewerThanNvrtcGetsPtx) {
  const std::string image = compile_module(R"(extern "C" __global__ void zero(int* x) { *x = 0; })", 990);
  EXPECT_THAT(image, HasSubstr(text(".target sm_", compiled_architecture(990))));
  EXPECT_EQ(compiled_architecture(90), 90);
}

TEST(Devices, OneThatIsOlderThanVoltaIsRefusedByName) {
  EXPECT_THAT([] { compiled_architecture(61); }, testing::ThrowsMessage<Error>(HasSubstr("not sm_61")));
}

TEST(Devices, ASliceWithoutRatesGetsUsableOnes) {
  for (const double reported : {0.0, 3e12}) {
    const GpuInfo slice = completed({.architecture = 90,
                                     .multiprocessors = 14,
                                     .threads_per_multiprocessor = 2048,
                                     .cycles_per_second = 0,
                                     .bytes_per_second = reported,
                                     .has_clusters = true});
    EXPECT_GT(slice.cycles_per_second, 1e9);
    EXPECT_THAT(slice.bytes_per_second, testing::AllOf(testing::Gt(1e11), testing::Lt(1e12)));
    EXPECT_FALSE(slice.has_clusters);
  }
}

TEST(Devices, AWholeOneKeepsItsDescription) {
  const GpuInfo whole = completed({.architecture = 90,
                                   .multiprocessors = 132,
                                   .threads_per_multiprocessor = 2048,
                                   .cycles_per_second = 2e9,
                                   .bytes_per_second = 4.8e12,
                                   .has_clusters = true});
  EXPECT_EQ(whole.bytes_per_second, 4.8e12);
  EXPECT_TRUE(whole.has_clusters);
}

}  // namespace
}  // namespace fusile::gpu
