#include "index/shape.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "print.h"
#include "support/text.h"

namespace fusile {
namespace {

Expr extent(int id) { return Expr::size(id, {.min = 0}, 10 + id); }

Shape random_sizes(std::mt19937& random) {
  const Shape choices{1, 2, 3, 4, 6, 8, 16, extent(0), extent(1), 8 * extent(2), extent(0) * extent(1), extent(1) + 1};
  Shape sizes(1 + random() % 5);
  for (Expr& entry : sizes) entry = choices[random() % choices.size()];
  if (element_count(sizes) == 1) sizes[0] = 5;
  return sizes;
}

TEST(Shapes, FlattenUndoesUnflatten) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const Shape sizes = random_sizes(random);
    const Expr loose = Expr::variable(Role::Register, 0, extent(3));
    const Expr tight = Expr::variable(Role::Axis, 0, element_count(sizes));
    for (const Expr& position : {tight, loose, 8 * loose + Expr::variable(Role::Lane, 0, 8), loose + 5}) {
      EXPECT_EQ(flatten_index(unflatten_index(position, sizes), sizes), position) << join(sizes);
    }
  }
}

TEST(Shapes, UnflattenUndoesFlatten) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 500; ++trial) {
    const Shape sizes = random_sizes(random);
    const Shape index = index_variables(Role::Dim, sizes);
    EXPECT_EQ(unflatten_index(flatten_index(index, sizes), sizes), index) << join(sizes);
  }
}

TEST(Shapes, AReshapeOfAReshapeIsOneReshape) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 500; ++trial) {
    const Shape first = random_sizes(random);
    Shape second = first;
    std::ranges::shuffle(second, random);
    const Shape index = index_variables(Role::Dim, second);
    const Expr position = flatten_index(index, second);
    const Expr address = flatten_index(index_variables(Role::Dim, first), first);
    EXPECT_EQ(substitute(address, Role::Dim, unflatten_index(position, first)), position)
        << join(first) << " as " << join(second);
  }
}

TEST(Shapes, TheLeadingDigitIsNotWrapped) {
  const Expr position = Expr::variable(Role::Register, 0, 1000);
  EXPECT_EQ(unflatten_index(position, {1, 3, 1, 4}), (Shape{0, floor_div(position, 4), 0, mod(position, 4)}));
}

TEST(Shapes, StridesFollowAnOrder) {
  const Shape sizes{2, extent(0), 5};
  const Shape strides = dense_strides(sizes, std::array{0, 2, 1});
  EXPECT_EQ(strides, (Shape{5 * extent(0), 1, extent(0)}));
  EXPECT_EQ(stride_order(strides), (std::vector{0, 2, 1}));
  EXPECT_TRUE(is_dense(sizes, strides));
  EXPECT_TRUE(is_dense({3, 1, 2}, {1, 99, 3}));
  EXPECT_FALSE(is_dense({3, 2}, {1, 4}));
  EXPECT_FALSE(is_dense({3, 2}, {1, 0}));
  EXPECT_TRUE(same_strides({3, 1}, {1, 3}, {1, 7}));
  EXPECT_FALSE(same_strides({3, 2}, {1, 3}, {1, 7}));
}

TEST(Shapes, AnEmptyTensorSpansNothing) {
  const Expr span = span_of({extent(0), 3}, {10, 2});
  EXPECT_EQ(evaluate(span, std::array<int64_t, 1>{4}), 35);
  EXPECT_EQ(evaluate(span, std::array<int64_t, 1>{0}), 0);
  EXPECT_EQ(span_of({0, 3}, {10, 2}), 0);
}

TEST(Shapes, OnlyALinearAddressIsStrided) {
  const Shape index = index_variables(Role::Dim, {4, 1, extent(0)});
  const Strided strided = as_strided(index[0] * extent(0) - index[2] + 7, index).value();
  EXPECT_EQ(strided.strides, (Shape{extent(0), 0, -1}));
  EXPECT_EQ(strided.offset, 7);
  EXPECT_FALSE(as_strided(index[0] * index[2], index));
  EXPECT_FALSE(as_strided(mod(index[2], 3), index));
}

}  // namespace
}  // namespace fusile
