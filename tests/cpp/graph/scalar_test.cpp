#include "graph/scalar.h"

#include <gtest/gtest.h>

#include <cmath>

namespace fusile {
namespace {

TEST(Scalar, EveryHalfSurvivesARoundTripAndTiesGoToEven) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    for (uint64_t bits = 0; bits < 0xffff; ++bits) {
      const double value = std::get<double>(from_bits(bits, dtype));
      const double next = std::get<double>(from_bits(bits + 1, dtype));
      if (std::isnan(value)) continue;
      ASSERT_EQ(to_bits(value, dtype), bits);
      if (!std::isfinite(next) || !std::isfinite(value)) continue;
      ASSERT_EQ(to_bits(convert((value + next) / 2, dtype), dtype), bits + bits % 2);
    }
  }
}

TEST(Scalar, ConversionsOverflowAndWrap) {
  EXPECT_EQ(convert(65519.0, DType::Float16), Scalar(65504.0));
  EXPECT_EQ(convert(65520.0, DType::Float16), Scalar(HUGE_VAL));
  EXPECT_EQ(convert(int64_t{200}, DType::Int8), Scalar(int64_t{-56}));
  EXPECT_EQ(convert(-1.9, DType::UInt8), Scalar(int64_t{255}));
  EXPECT_EQ(convert(0.25, DType::Bool), Scalar(int64_t{1}));
  EXPECT_EQ(identity_of(ScalarOp::Max, DType::Int16), Scalar(int64_t{-32768}));
}

}  // namespace
}  // namespace fusile
