#include "index/expr.h"

#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <thread>

#include "index/node.h"
#include "index/numbers.h"
#include "print.h"
#include "support/error.h"

namespace fusile {
namespace {

constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();

Expr size(int id, int64_t least = 0) { return Expr::size(id, {least, kHighest}, 16); }
Expr axis(int id, const Expr& extent) { return Expr::variable(Role::Axis, id, extent); }

class Exprs : public testing::Test {
 public:
  const Expr s0 = size(0);
  const Expr s1 = size(1);
  const Expr x = axis(0, 1000);
  const Expr y = axis(1, 1000);
  const Expr r = Expr::variable(Role::Register, 0, size(2));
  const Expr l = Expr::variable(Role::Lane, 0, 8);
};

TEST_F(Exprs, EqualPolynomialsAreEqual) {
  EXPECT_EQ((x + y) * (x - y), x * x - y * y);
  EXPECT_EQ((s0 + 1) * x - x * s0, x);
  EXPECT_EQ(min(x, y), min(y, x));
  EXPECT_NE(x, axis(0, 999));
  EXPECT_EQ(axis(0, 1), 0);
}

TEST_F(Exprs, TextFollowsStructure) {
  EXPECT_EQ(to_text(floor_div(y, s0) + x * 4), "4*a0 + (a1 // s0)");
  EXPECT_EQ(to_text(l - 3 - x * s0), "-s0*a0 + l0 - 3");
  EXPECT_EQ(to_text(max(5, mod(x + y, 2 * s1))), "max(((a0 + a1) % (2*s1)), 5)");
}

TEST_F(Exprs, MultiplesLeaveADivision) {
  for (const Expr& c : {Expr(12), s0, 3 * s0 * s1, s0 + 1, (s0 + 2) * s1}) {
    EXPECT_EQ(floor_div(x * c + y, c), x + floor_div(y, c)) << c;
    EXPECT_EQ(mod(x * c + y, c), mod(y, c)) << c;
    EXPECT_EQ(floor_div(x * c + axis(1, c), c), x) << c;
    EXPECT_EQ(mod(x * c + axis(1, c), c), axis(1, c)) << c;
    EXPECT_EQ(floor_div(x * c + c - 1 - axis(1, c), c), x) << c;
  }
}

TEST_F(Exprs, CommonFactorsCancel) {
  for (const Expr& g : {Expr(6), s0, 2 * s0, s0 + 1}) {
    const Expr low = axis(1, g);
    EXPECT_EQ(floor_div(g * x + low, g * s1), floor_div(x, s1)) << g;
    EXPECT_EQ(mod(g * x + low, g * 5), g * mod(x, 5) + low) << g;
  }
  EXPECT_EQ(floor_div(12 * x + 8 * y + axis(2, 4), 48), floor_div(3 * x + 2 * y, 12));
}

TEST_F(Exprs, RangesFixAQuotient) {
  EXPECT_EQ(floor_div(l + 17, 16), 1);
  EXPECT_EQ(mod(l + 17, 16), l + 1);
  EXPECT_EQ(floor_div(9 * axis(0, 4) + axis(1, 4), 8), axis(0, 4));
}

TEST_F(Exprs, NestedDivisionsMerge) {
  EXPECT_EQ(floor_div(floor_div(x, s0), 3), floor_div(x, 3 * s0));
  EXPECT_EQ(ceil_div(ceil_div(s0, 2), 4), ceil_div(s0, 8));
  EXPECT_EQ(mod(mod(x, 4 * s0), s0), mod(x, s0));
  EXPECT_EQ(floor_div(mod(x, 32), 8), mod(floor_div(x, 8), 4));
}

TEST_F(Exprs, QuotientsAndRemaindersJoin) {
  for (const Expr& a : {Expr(7), s0, s0 + 1}) {
    for (const Expr& scale : {Expr(1), Expr(-3), s1, s0 + 1}) {
      EXPECT_EQ(scale * a * floor_div(x, a) + y + scale * mod(x, a), scale * x + y) << a << ", " << scale;
      EXPECT_EQ(scale * a * mod(floor_div(x, a), 5) + scale * mod(x, a), scale * mod(x, 5 * a)) << a << ", " << scale;
    }
  }
}

TEST_F(Exprs, LanesStayOutOfDivisions) {
  for (const Expr& k : {Expr(3), Expr(16), s0, 3 * s0, s0 * s1, s0 + 1}) {
    EXPECT_EQ(floor_div(8 * r + l, 8 * k), floor_div(r, k)) << k;
    EXPECT_EQ(mod(8 * r + l, 8 * k), 8 * mod(r, k) + l) << k;
    EXPECT_EQ(mod(32 * r + l + 24, 8 * k), 8 * mod(4 * r + 3, k) + l) << k;
    EXPECT_FALSE(floor_div(64 * s1 - 1 - 8 * r - l, 8 * k).mentions(Role::Lane)) << k;
    EXPECT_EQ(linear_in(mod(63 - 8 * r - l, 8 * k), l).value().coefficient, -1) << k;
  }
  EXPECT_EQ(floor_div(63 - 8 * r - l, 8), 7 - r);
}

TEST_F(Exprs, ProvesWithExtentsAndStructure) {
  const Expr i = axis(0, s0);
  const Expr j = axis(1, s1);
  EXPECT_TRUE(known_less(j * s0 + i, s0 * s1));
  EXPECT_TRUE(known_less(floor_div(axis(0, s0 * s1), s1), s0));
  EXPECT_TRUE(known_less(mod(x, s0), s0));
  EXPECT_TRUE(known_less(2 * axis(0, ceil_div(s0, 2)), s0));
  EXPECT_TRUE(known_less(8 * axis(0, floor_div(s0, 8)) + l, s0));
  EXPECT_TRUE(known_at_most(min(s0, 5), s0));
  EXPECT_TRUE(known_at_most(floor_div(s0, 2), s0));
  EXPECT_TRUE(known_at_most(floor_div(s0, s1), s0));
  EXPECT_TRUE(known_at_most(s0, 8 * ceil_div(s0, 8)));
  EXPECT_TRUE(known_at_most(max(s0 - 3, 0), s0));
  EXPECT_TRUE(known_at_most(0, s0 - min(s0, s1)));
  EXPECT_TRUE(known_at_most(s0, s0 * size(1, 1)));
}

TEST_F(Exprs, ProvesNothingThatAnEmptyOrHugeSizeBreaks) {
  EXPECT_FALSE(known_at_most(s0, s0 * s1));
  EXPECT_FALSE(known_less(floor_div(s0, 2), s0));
  EXPECT_FALSE(known_at_most(s0, kHighest - 1));
  EXPECT_FALSE(known_at_most(s0 - s1, kHighest / 2));
  EXPECT_EQ(min(s0, kHighest), s0);
  EXPECT_EQ(max(s0 - 5, kLowest), s0 - 5);
}

TEST_F(Exprs, OverflowIsAnError) {
  EXPECT_THROW(Expr(kHighest) + 1, Error);
  EXPECT_THROW(x * kHighest * 2, Error);
  EXPECT_THROW(-Expr(kLowest), Error);
  EXPECT_EQ((x * kHighest).range(), (Range{0, kHighest}));
  EXPECT_EQ(floor_div(kLowest, 3), kLowest / 3 - 1);
}

TEST_F(Exprs, DividesExactly) {
  EXPECT_EQ(exact_div((s0 + 1) * (s1 + 2) * 6, 2 * s0 + 2), 3 * s1 + 6);
  EXPECT_EQ(exact_div(s0 * s1 + 1, s0), std::nullopt);
  EXPECT_EQ(known_divisor(24 * s0 + min(16 * x, 800)), 8);
  EXPECT_EQ(known_divisor(0), 0);
}

TEST_F(Exprs, SubstitutesAtOnceAndInExtents) {
  EXPECT_EQ(substitute(2 * x + y, Role::Axis, std::array{y, x}), 2 * y + x);
  EXPECT_EQ(substitute(floor_div(axis(0, s0), 4) + s0, Role::Size, std::array{Expr(4)}), 4);
}

TEST_F(Exprs, FindsLinearParts) {
  const Linear linear = linear_in((s0 + 2) * x + mod(y, 3), x).value();
  EXPECT_EQ(linear.coefficient, s0 + 2);
  EXPECT_EQ(linear.rest, mod(y, 3));
  EXPECT_FALSE(linear_in(x * x, x));
  EXPECT_FALSE(linear_in(x + mod(x, 3), x));
}

TEST_F(Exprs, WalksReachSharedParts) {
  Expr deep = x;
  for (int level = 0; level < 10; ++level) deep = mod(deep, 31) * 37 + floor_div(deep, 31) + y;
  EXPECT_EQ(variables(deep), (std::vector{x, y}));
  const Expr swapped = substitute(deep, Role::Axis, std::array{y, x});
  EXPECT_TRUE(substitute(swapped, Role::Axis, std::array{y, x}) == deep);
}

TEST_F(Exprs, NoneGrowsPastTheLimit) {
  const auto repeat = [&](const auto& step) {
    Expr value = x;
    for (int level = 0; level < 80; ++level) value = step(value, level);
  };
  EXPECT_THROW(repeat([&](const Expr& e, int) { return mod(e, 31) * 37 + floor_div(e, 31) + y; }), Error);
  EXPECT_THROW(repeat([&](const Expr& e, int id) { return e * (Expr::size(id, {0, 9}, 1) + 1); }), Error);
}

TEST(Bisection, DecidesWhatIntervalsCannot) {
  const Expr d = Expr::variable(Role::Dim, 0, 1000);
  const Expr hump = d * (999 - d);
  EXPECT_EQ(stays_within(hump, {0, 499 * 500}), true);
  EXPECT_EQ(stays_within(hump, {0, 499 * 500 - 1}), false);
  // It is in range at both ends.
  EXPECT_EQ(stays_within(mod(d, 111), {0, 109}), false);
  EXPECT_EQ(stays_within(floor_div(d + 5, 3) - floor_div(d, 3), {1, 2}), true);
}

TEST_F(Exprs, DroppedExpressionsAreFreed) {
  const auto identity = [&] { return ExprIdentity{Expr::Kind::Mod, {x, 977}}; };
  // A node keeps the companion that it was first made with.
  EXPECT_EQ(ExprNode::of(ExprNode::intern(identity(), 1))->companion, 1);
  EXPECT_EQ(ExprNode::of(ExprNode::intern(identity(), 2))->companion, 2);
}

TEST_F(Exprs, ThreadsShareOneNormalForm) {
  const auto build = [&](int k) { return mod(x * (k % 7) + y, s0 + k % 3); };
  std::array<Expr, 4> results;
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (Expr& result : results) {
      threads.emplace_back([&] {
        for (int k = 0; k <= 1000; ++k) result = build(k);
      });
    }
  }
  for (const Expr& result : results) EXPECT_EQ(result, build(1000));
}

TEST(Numbers, AgreeWithEvaluatingEachExpression) {
  const Expr rows = Expr::size(0, {0, 1000}, 8);
  const Expr width = Expr::size(2, {1, 1000}, 8);
  const Expr pitch = 3 * rows * width + width + 5;
  const Shape values{pitch,        7, rows, floor_div(pitch - 40, width), pitch, mod(pitch, 4), min(rows, width),
                     max(pitch, 9)};
  const Numbers numbers(values);
  std::vector<int64_t> room;
  for (const std::vector<int64_t>& sizes : {std::vector<int64_t>{0, -1, 1}, {2, -1, 3}, {999, -1, 17}}) {
    const std::span<const int64_t> actual = numbers.get(sizes, room);
    ASSERT_EQ(actual.size(), values.size());
    for (size_t i = 0; i < values.size(); ++i) EXPECT_EQ(actual[i], evaluate(values[i], sizes)) << i;
  }
}

}  // namespace
}  // namespace fusile
