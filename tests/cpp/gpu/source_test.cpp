// What can be seen of kernels without running them.
#include <gmock/gmock.h>

#include "backend/gpu/nvidia/nvrtc.h"
#include "backend/gpu/target.h"
#include "gpu/cases.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

using testing::HasSubstr;

constexpr GpuInfo kH100{.architecture = 90,
                        .multiprocessors = 132,
                        .threads_per_multiprocessor = 2048,
                        .cycles_per_second = 1.98e9,
                        .bytes_per_second = 3.35e12,
                        .shared_bytes = 227 << 10,
                        .has_clusters = true,
                        .makes_tensor_maps = true};

struct Choice {
  Schedule schedule;
  std::string source;
};

/// What the tuner is first offered that has this knob at `least` or more.
std::vector<Choice> offers(const Case& test, const GpuInfo& gpu, const std::string& knob, int64_t least) {
  const GpuTarget target(gpu, std::identity(), nullptr);
  const Bundle kernel = test.kernel(target);
  std::vector<Choice> choices;
  for (const Schedule& schedule : target.neighbours(kernel, target.choose(kernel))) {
    if (schedule.knobs.at(knob) >= least) choices.push_back({schedule, target.compile(kernel, schedule).source});
  }
  return choices;
}

Choice choose(const Case& test) {
  const GpuTarget target(kH100, std::identity(), nullptr);
  const Bundle kernel = test.kernel(target);
  const Schedule schedule = target.choose(kernel);
  return {schedule, target.compile(kernel, schedule).source};
}

TEST(Source, MovesDenseOperandsSixteenBytesAtATimeAtOddWidths) {
  const std::string source = choose(scale_and_shift(DType::BFloat16, 65536, 1001)).source;
  EXPECT_THAT(source, HasSubstr("*(const Pack<unsigned, 4>*)&b"));
  EXPECT_THAT(source, HasSubstr("*(Pack<unsigned, 4>*)&b3["));
  EXPECT_THAT(source, testing::Not(HasSubstr("long long")));
}

TEST(Source, MovesRowsOfOddLengthSixteenBytesAtATime) {
  for (const int64_t length : {255, 4099, 50257}) {
    const std::string source = choose(softmax(DType::BFloat16, {4096, length}, {1})).source;
    EXPECT_THAT(source, HasSubstr("*(const Pack<unsigned, 4>*)&b0["));
    EXPECT_THAT(source, HasSubstr("*(Pack<unsigned, 4>*)&b1["));
  }
}

TEST(Source, AssumesNeitherAlignmentNorNarrowIndices) {
  Case test = scale_and_shift(DType::Float32, 1 << 20, 1 << 12);
  test.favourable = false;
  const std::string source = choose(test).source;
  EXPECT_THAT(source, testing::Not(HasSubstr("Pack")));
  EXPECT_THAT(source, testing::Not(HasSubstr("const int ")));
}

TEST(Source, HoldsOnlyTheHelpersThatItUses) {
  EXPECT_THAT(choose(scale_and_shift(DType::Float32, 4, 4)).source, testing::Not(HasSubstr("__device__")));
}

TEST(Choice, KeepsARowInRegistersWhenItFits) {
  EXPECT_THAT(choose(softmax(DType::BFloat16, {16384, 8192}, {1})).source, testing::Not(HasSubstr("for (")));
  EXPECT_THAT(choose(softmax(DType::BFloat16, {2048, 1 << 20}, {1})).source, HasSubstr("for ("));
}

TEST(Choice, PeelsOnlyLongMisalignedRowsOfAlignedBuffers) {
  const auto peels = [](int64_t length, bool favourable) {
    Case test = softmax(DType::BFloat16, {65536, length}, {1});
    test.favourable = favourable;
    return choose(test).schedule.knobs.at("peel") != 0;
  };
  EXPECT_TRUE(peels(1001, true));
  EXPECT_FALSE(peels(1001, false));
  EXPECT_FALSE(peels(1000, true));
  EXPECT_FALSE(peels(13, true));
}

TEST(Choice, KeepsThreadsToColumnsOnlyToSpareGathers) {
  EXPECT_GT(choose(scale_by_group(64, 4096)).schedule.knobs.at("column_axes"), 0);
  EXPECT_EQ(choose(scale_and_shift(DType::BFloat16, 65536, 1024)).schedule.knobs.at("column_axes"), 0);
}

TEST(Choice, StashesLongRowsWhereSeveralBlocksShareAMultiprocessor) {
  const auto knob = [](int64_t rows, int64_t length, const char* name) {
    return choose(softmax(DType::BFloat16, {rows, length}, {1})).schedule.knobs.at(name);
  };
  EXPECT_EQ(knob(4096, 32768, "stash"), 1);
  EXPECT_EQ(knob(4096, 32768, "cluster"), 1);
  EXPECT_EQ(knob(4096, 131072, "cluster"), 4);
  EXPECT_EQ(knob(4096, 1 << 20, "stash"), 0);
  EXPECT_EQ(knob(4, 131072, "stash"), 0);
}

TEST(Choice, GivesABlockOfShortRowsEnoughToMove) {
  const auto knobs = choose(softmax(DType::BFloat16, {1 << 22, 5}, {1})).schedule.knobs;
  EXPECT_EQ(knobs.at("team"), 1);
  EXPECT_EQ(knobs.at("teams"), 256);
}

TEST(Choice, GivesAThreadEnoughShortRowsToFillVectors) {
  const Schedule schedule = choose(plain_reduction(ScalarOp::Add, DType::Float32, {1 << 24, 3}, {1})).schedule;
  ASSERT_EQ(schedule.kind, "stencil");
  EXPECT_EQ(schedule.knobs.at("length_0") % 2, 0);
  EXPECT_EQ(schedule.knobs.at("length_1"), 3);
}

TEST(Choice, TakesNoRowsOfACatForWindows) {
  Case test{"rows in two pieces"};
  const ValueId rows =
      test.graph.cat({test.input(DType::Float32, {1 << 20, 16}), test.input(DType::Float32, {1 << 20, 16})}, 1);
  test.output(test.graph.apply(ScalarOp::Sub, {rows, test.spread(ScalarOp::Max, rows, {1})}));
  EXPECT_EQ(choose(test).schedule.kind, "reduction");
}

TEST(Choice, HoldsColumnsOfHundredsInRegisters) {
  const Choice choice = choose(softmax(DType::Float32, {20, 500, 4096}, {1}));
  EXPECT_EQ(choice.schedule.knobs.at("across"), 1);
  EXPECT_EQ(choice.source.find("for ("), std::string::npos);
}

TEST(Neighbours, HoldALongRowAsTheDeviceAllows) {
  const Case test = softmax(DType::BFloat16, {2048, 65536}, {1});
  const auto is_in_registers = [](const Choice& choice) { return choice.source.find("for (") == std::string::npos; };
  EXPECT_TRUE(std::ranges::any_of(offers(test, kH100, "cluster", 2), is_in_registers));

  GpuInfo older = kH100;
  older.has_clusters = false;
  EXPECT_TRUE(offers(test, older, "cluster", 2).empty());
  EXPECT_EQ(offers(test, older, "stash", 1).size(), 1);
  older.shared_bytes = 128 << 10;  // the row alone
  EXPECT_TRUE(offers(test, older, "stash", 1).empty());
}

TEST(Choice, SplitsOnlyFewLongRows) {
  const auto split = [](const Shape& sizes, int dim) {
    return choose(plain_reduction(ScalarOp::Add, DType::Float32, sizes, {dim})).schedule.knobs.at("split");
  };
  EXPECT_GT(split({2, 1 << 24}, 1), 1);
  EXPECT_GT(split({65536, 1024}, 0), 1);
  EXPECT_EQ(split({2, 1024}, 1), 1);
  EXPECT_EQ(split({65536, 16384}, 1), 1);
}

TEST(Choice, ReadsWholeLinesAcrossAMiddleDimension) {
  const auto knobs = [](const Shape& sizes) {
    return choose(plain_reduction(ScalarOp::Add, DType::Float32, sizes, {1})).schedule.knobs;
  };
  EXPECT_EQ(knobs({128, 4096, 255}).at("teams"), 64);
  EXPECT_EQ(knobs({8192, 512, 12}).at("teams"), 4);
  EXPECT_EQ(knobs({8192, 512, 12}).at("team"), 64);
}

Case activated_product(ScalarOp activation, const Shape& sizes) {
  Case test{"an activated product"};
  const ValueId rounded = test.graph.cast(product(test, DType::BFloat16, sizes), DType::BFloat16);
  test.output(test.graph.apply(activation, {test.graph.cast(rounded, DType::Float32)}));
  return test;
}

TEST(Choice, PersistsOnlyWithManyDeepTilesAndNoCalls) {
  const auto persists = [](ScalarOp activation, const Shape& sizes) {
    return choose(activated_product(activation, sizes)).schedule.knobs.at("pieces") > 0;
  };
  EXPECT_TRUE(persists(ScalarOp::Erf, {8192, 3072, 1024}));
  EXPECT_FALSE(persists(ScalarOp::Sin, {8192, 3072, 1024}));
  EXPECT_FALSE(persists(ScalarOp::Erf, {1024, 1024, 4096}));
  EXPECT_FALSE(persists(ScalarOp::Erf, {8192, 3072, 128}));
  EXPECT_FALSE(persists(ScalarOp::Erf, {8192, 3072, 1020}));
}

TEST(Choice, LaysLanesAlongTheInnermostAxis) {
  const auto across = [](int dim) {
    return choose(plain_reduction(ScalarOp::Add, DType::Float32, {64, 512, 512}, {dim})).schedule.knobs.at("across");
  };
  EXPECT_EQ(across(0), 1);
  EXPECT_EQ(across(1), 1);
  EXPECT_EQ(across(2), 0);
}

class Nvrtc : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Nvrtc, testing::Values(75, 80, 90), testing::PrintToStringParamName());

TEST_P(Nvrtc, CompilesEveryOperationAndSchedule) {
  std::vector cases{scale_and_shift(DType::Float16, 65536, 1001),
                    embedding(30000, 4096, 768),
                    scale_by_group(64, 4096),
                    softmax(DType::BFloat16, {16384, 4096}, {1}),
                    softmax(DType::Float32, {1 << 20, 64}, {0}),
                    softmax(DType::Float16, {4096, 50257}, {1}),
                    plain_reduction(ScalarOp::Or, DType::Bool, {1 << 24}, {0})};
  for (const DType dtype : {DType::Int8, DType::Int64, DType::Float32, DType::Float64}) {
    cases.push_back(every_operation(dtype));
  }
  for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float64}) cases.push_back(every_conversion(dtype));
  for (const Case& test : cases) {
    EXPECT_THAT(compile_module(choose(test).source, GetParam()), testing::StartsWith("\177ELF")) << test.name;
  }
}

TEST_P(Nvrtc, CompilesClustersAndStashes) {
  GpuInfo gpu = kH100;
  gpu.has_clusters = GetParam() >= 90;
  const std::vector<Choice> stashes = offers(softmax(DType::BFloat16, {2048, 50257}, {1}), gpu, "stash", 1);
  const auto found = std::ranges::find(stashes, gpu.has_clusters,
                                       [](const Choice& choice) { return choice.schedule.knobs.at("cluster") > 1; });
  ASSERT_NE(found, stashes.end());
  EXPECT_THAT(compile_module(found->source, GetParam()), testing::StartsWith("\177ELF"));
}

TEST(NvrtcOnHopper, CompilesAPersistentProduct) {
  const std::string source = choose(activated_product(ScalarOp::Erf, {8192, 3072, 1024})).source;
  EXPECT_THAT(source, HasSubstr("start_box_copy("));
  EXPECT_THAT(compile_module(source, 90), testing::StartsWith("\177ELF"));
}

TEST(NvrtcErrors, NameTheCause) {
  EXPECT_THAT([] { compile_module("", 11); }, testing::ThrowsMessage<Error>(HasSubstr("sm_11")));
  EXPECT_THAT([] { compile_module("int x = missing;", 80); },
              testing::ThrowsMessage<InternalError>(HasSubstr("\"missing\" is undefined")));
}

}  // namespace
}  // namespace fusile::gpu
