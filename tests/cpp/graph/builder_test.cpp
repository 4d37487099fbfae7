#include "graph/builder.h"

#include <gtest/gtest.h>

#include "support/error.h"

namespace fusile {
namespace {

class Builder : public testing::Test {
 protected:
  GraphBuilder g;
  Shape sizes{4, Expr::size(0, {2, 1000}, 5), 6};
  ValueId x = g.input(0, DType::Float32, {}, sizes, contiguous_strides(sizes));
};

TEST_F(Builder, ViewsThatUndoEachOtherVanish) {
  EXPECT_EQ(g.reshape(g.reshape(x, {sizes[1] * 8, 3}), sizes), x);
  EXPECT_EQ(g.permute(g.permute(x, {1, 2, 0}), {2, 0, 1}), x);
}

TEST_F(Builder, EqualNodesAreSharedButZerosOfTwoSignsAreNot) {
  EXPECT_EQ(g.apply(ScalarOp::Exp, {x}), g.apply(ScalarOp::Exp, {x}));
  EXPECT_NE(g.constant(0.0, DType::Float32, {}, sizes), g.constant(-0.0, DType::Float32, {}, sizes));
}

TEST_F(Builder, OnlyALosslessRoundTripOfCastsIsDropped) {
  EXPECT_EQ(g.cast(g.cast(x, DType::Float64), DType::Float32), x);
  EXPECT_NE(g.cast(g.cast(x, DType::BFloat16), DType::Float32), x);
}

TEST_F(Builder, MismatchedOperandsAreAnInternalError) {
  EXPECT_THROW(g.apply(ScalarOp::Add, {x, g.cast(x, DType::Float64)}), InternalError);
}

}  // namespace
}  // namespace fusile
