// Builds random expressions together with their values at many points, computed with plain integers.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "index/expr.h"
#include "print.h"

namespace fusile {
namespace {

constexpr int kPoints = 48;

/// An expression, and what it must give at each point.
struct Tabulated {
  Expr expr;
  std::vector<int64_t> values;
};

int64_t floored(int64_t x, int64_t d) {
  return static_cast<int64_t>(std::floor(static_cast<double>(x) / static_cast<double>(d)));
}

template <class Symbolic, class Plain>
Tabulated combine(const Tabulated& left, const Tabulated& right, Symbolic symbolic, Plain plain) {
  Tabulated result{symbolic(left.expr, right.expr), left.values};
  std::ranges::transform(left.values, right.values, result.values.begin(), plain);
  return result;
}

Tabulated constant(int64_t value) { return {value, std::vector(kPoints, value)}; }
Tabulated operator+(const Tabulated& a, const Tabulated& b) { return combine(a, b, std::plus(), std::plus()); }
Tabulated operator-(const Tabulated& a, const Tabulated& b) { return combine(a, b, std::minus(), std::minus()); }
Tabulated operator*(const Tabulated& a, const Tabulated& b) {
  return combine(a, b, std::multiplies(), std::multiplies());
}
Tabulated operator/(const Tabulated& a, const Tabulated& b) { return combine(a, b, floor_div, floored); }
Tabulated operator%(const Tabulated& a, const Tabulated& b) {
  return combine(a, b, mod, [](int64_t x, int64_t d) { return x - d * floored(x, d); });
}

/// Three sizes and four axes, with values that favour the ends of their ranges. Size 2 may be zero.
class World {
 public:
  explicit World(int seed) : random_(seed) {
    for (int id = 0; id < 3; ++id) {
      const int64_t least = id == 2 ? 0 : 1 + pick(2);
      const Range range{least, pick(2) ? least + 5 : Range().max};
      sizes_.push_back(sampled(Expr::size(id, range, 4), least, constant(6)));
    }
    for (int id = 0; id < 4; ++id) {
      const Tabulated extent = positive();
      axes_.push_back(sampled(Expr::variable(Role::Axis, id, extent.expr), 0, extent));
    }
  }

  Tabulated expression(int depth) {
    if (depth == 0) return leaf();
    const Tabulated x = expression(depth - 1);
    const Tabulated d = positive();
    // clang-format off
    switch (pick(11)) {
      case 0: return x + expression(depth - 1);
      case 1: return x - expression(pick(depth));
      case 2: return x * leaf();
      case 3: return x * d + leaf();
      case 4: return x / d;
      case 5: return x % d;
      case 6: return (x * d + leaf()) / (d * positive());
      case 7: return (x * d + leaf()) % (d * positive());
      case 8: return (pick(2) ? x / d : (x / d + constant(pick(2))) % positive()) * d + x % d;
      case 9: return combine(x, expression(pick(depth)), fusile::min, std::ranges::min);
      default: return combine(x, expression(pick(depth)), fusile::max, std::ranges::max);
    }
    // clang-format on
  }

  /// Reads the simplified form without the help of the simplifier.
  int64_t value_at(const Expr& value, int point) const {
    if (const auto known = value.constant()) return *known;
    if (value.kind() == Expr::Kind::Variable) {
      return (value.role() == Role::Size ? sizes_ : axes_)[value.id()].values[point];
    }
    std::vector<int64_t> x;
    for (const Expr& operand : value.operands()) x.push_back(value_at(operand, point));
    // clang-format off
    switch (value.kind()) {
      case Expr::Kind::Sum: return std::accumulate(x.begin(), x.end(), int64_t{0});
      case Expr::Kind::Product: return std::accumulate(x.begin(), x.end(), int64_t{1}, std::multiplies());
      case Expr::Kind::FloorDiv: return floored(x[0], x[1]);
      case Expr::Kind::Mod: return x[0] - x[1] * floored(x[0], x[1]);
      case Expr::Kind::Min: return std::min(x[0], x[1]);
      default: return std::max(x[0], x[1]);
    }
    // clang-format on
  }

 private:
  int pick(int64_t count) { return static_cast<int>(random_() % count); }

  Tabulated sampled(const Expr& variable, int64_t least, const Tabulated& count) {
    Tabulated result{variable, {}};
    for (const int64_t limit : count.values) {
      const int64_t end = pick(2) ? 0 : limit - 1;
      result.values.push_back(least + (pick(2) ? end : pick(limit)));
    }
    return result;
  }

  Tabulated positive() {
    // clang-format off
    switch (pick(7)) {
      case 0: return sizes_[pick(2)];
      case 1: return sizes_[pick(2)] * (pick(2) ? sizes_[pick(2)] : constant(2 << pick(2)));
      case 2: return sizes_[pick(3)] + constant(1);
      case 3: return constant(2 << pick(3));
      case 4: return (sizes_[pick(3)] + constant(3)) / constant(2);
      default: return constant(1 + pick(12));
    }
    // clang-format on
  }

  Tabulated leaf() {
    if (pick(3)) return axes_[pick(4)];
    return pick(2) ? sizes_[pick(3)] : constant(pick(30) - 10);
  }

  std::mt19937 random_;
  std::vector<Tabulated> sizes_;
  std::vector<Tabulated> axes_;
};

TEST(BruteForce, SimplifyingKeepsValuesWithinTheRange) {
  for (int seed = 0; seed < 4000; ++seed) {
    World world(seed);
    const auto [expr, values] = world.expression(1 + seed % 4);
    for (int point = 0; point < kPoints; ++point) {
      ASSERT_EQ(world.value_at(expr, point), values[point]) << "seed " << seed << ": " << expr;
      ASSERT_EQ(std::clamp(values[point], expr.range().min, expr.range().max), values[point]) << "seed " << seed;
      ASSERT_EQ(std::gcd(values[point], known_divisor(expr)), known_divisor(expr)) << "seed " << seed;
    }
  }
}

TEST(BruteForce, WhatIsProvenHolds) {
  int proofs_beyond_ranges = 0;
  for (int seed = 0; seed < 8000; ++seed) {
    World world(seed);
    const Tabulated left = world.expression(seed % 3);
    const Tabulated right = world.expression(seed / 3 % 3);
    const int64_t gap = std::ranges::min((right - left).values);
    ASSERT_FALSE(known_at_most(left.expr + gap + 1, right.expr)) << left.expr << " and " << right.expr;
    if (known_at_most(left.expr + gap, right.expr) && (right.expr - left.expr).range().min < gap) {
      ++proofs_beyond_ranges;
    }
  }
  EXPECT_GT(proofs_beyond_ranges, 100);
}

}  // namespace
}  // namespace fusile
