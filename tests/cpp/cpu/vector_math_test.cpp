#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numbers>
#include <random>
#include <sstream>
#include <utility>
#include <vector>

#include "cpu/kernel_runner.h"
#include "support/text.h"

namespace fusile::cpu {
namespace {

constexpr int64_t kBatch = 1 << 16;

/// `op` of up to kBatch floats or doubles, or pairs of them.
template <class Float>
class Compiled {
 public:
  explicit Compiled(ScalarOp op) {
    const DType dtype = sizeof(Float) == 4 ? DType::Float32 : DType::Float64;
    Body body{.axes = {{kBatch}}, .buffers = {{dtype, kBatch}, {dtype, kBatch}, {dtype, kBatch, true}}};
    body.terms = {{term::Load{0, body.variable(0)}, dtype, {}, kNoTerm, 1},
                  {term::Load{1, body.variable(0)}, dtype, {}, kNoTerm, 1},
                  {term::Apply{op}, dtype, {0, 1}, kNoTerm, 1}};
    body.terms[2].operands.resize(info(op).arity);
    body.stores = {{2, body.variable(0), 2, 1}};
    const auto target = make_target();
    body.target = target->shared_info();
    const Bundle kernel{{{body, 1, {.alignments = {4, 4, 4}}}}};
    kernel_ = target->load(target->compile(kernel, target->choose(kernel)));
  }

  std::vector<Float> operator()(std::vector<Float> left, std::vector<Float> right = {}) const {
    const size_t count = left.size();
    left.resize(kBatch);
    right.resize(kBatch);
    std::vector<Float> outputs(kBatch);
    SerialLauncher launcher(1);
    kernel_->run(std::vector<void*>{left.data(), right.data(), outputs.data()}, {}, launcher);
    outputs.resize(count);
    return outputs;
  }

 private:
  std::unique_ptr<Kernel> kernel_;
};

/// Infinite if `actual` has the wrong sign, or is not the NaN or infinity that `exact` rounds to.
template <class Float>
double error_in_ulps(Float actual, long double exact) {
  using Limits = std::numeric_limits<Float>;
  if (std::isnan(exact) || std::isnan(actual)) return std::isnan(exact) && std::isnan(actual) ? 0 : INFINITY;
  if (std::signbit(actual) != std::signbit(exact)) return INFINITY;
  if (std::isinf(static_cast<Float>(exact))) return std::isinf(actual) ? 0 : INFINITY;
  const int last_place = std::max(std::ilogb(exact), Limits::min_exponent - 1) - (Limits::digits - 1);
  return static_cast<double>(std::ldexp(std::abs(actual - exact), -last_place));
}

/// Any bits, moderate magnitudes, neighbours of 1 and small whole numbers, in equal parts.
template <class Float>
std::vector<Float> random_floats(std::mt19937_64& generator) {
  using Bits = std::conditional_t<sizeof(Float) == 4, uint32_t, uint64_t>;
  std::vector<Float> values(kBatch);
  for (Float& value : values) {
    const double unit = std::uniform_real_distribution<double>(-1, 1)(generator);
    const int shift = static_cast<int>(generator() % 50);
    value = std::array{
        std::bit_cast<Float>(static_cast<Bits>(generator())), static_cast<Float>(std::ldexp(unit, shift % 14 - 3)),
        static_cast<Float>(1 + std::ldexp(unit, -shift)), static_cast<Float>(std::round(unit * 40))}[generator() % 4];
  }
  return values;
}

template <class Float>
std::vector<Float> limits() {
  const Float infinity = std::numeric_limits<Float>::infinity();
  const Float nan = std::numeric_limits<Float>::quiet_NaN();
  return {0.0, -0.0, infinity, -infinity, nan, -nan};
}

struct Function {
  ScalarOp op;
  long double (*unary)(long double) = nullptr;
  long double (*binary)(long double, long double) = nullptr;
  double most_ulps = 4;

  long double exact(long double x, long double y) const { return unary != nullptr ? unary(x) : binary(x, y); }
};

class VectorMath : public testing::TestWithParam<Function> {
 protected:
  template <class Float>
  void expect_accurate(const Compiled<Float>& function, const std::vector<Float>& left,
                       const std::vector<Float>& right) {
    const std::vector<Float> outputs = function(left, right);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const double error = error_in_ulps(outputs[i], GetParam().exact(left[i], right[i]));
      if (error > worst_)
        std::tie(worst_, worst_case_) =
            std::pair(error, (std::ostringstream() << std::hexfloat << left[i] << ", " << right[i]).str());
    }
  }

  template <class Float>
  void expect_accurate_at_random() {
    const Compiled<Float> function(GetParam().op);
    std::mt19937_64 generator(0);  // NOLINT(cert-msc*)
    for (int batch = 0; batch < 4; ++batch) {
      const std::vector<Float> left = random_floats<Float>(generator);
      expect_accurate(function, left, random_floats<Float>(generator));
    }
    std::vector<Float> edges = limits<Float>();
    edges.insert(edges.end(), {1, -1, 0.5, -0.5, 2, -2, 3, -3, std::numeric_limits<Float>::max(),
                               std::numeric_limits<Float>::denorm_min()});
    for (const Float right : edges) expect_accurate(function, edges, std::vector(edges.size(), right));
  }

  template <class Float>
  void expect_rounded_at_limits() {
    const std::vector<Float> inputs = limits<Float>();
    const std::vector<Float> outputs = Compiled<Float>(GetParam().op)(inputs, inputs);
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_EQ(error_in_ulps(outputs[i], static_cast<Float>(GetParam().exact(inputs[i], inputs[i]))), 0)
          << inputs[i] << " gives " << outputs[i];
  }

  void TearDown() override {
    RecordProperty("worst_ulps", std::to_string(worst_));
    EXPECT_LE(worst_, GetParam().most_ulps) << "at " << worst_case_;
  }

 private:
  double worst_ = 0;
  std::string worst_case_;
};

/// FUSILE_SWEEP_STRIDE=1 tries every float32.
TEST_P(VectorMath, IsAccurateAcrossFloat32) {
  const char* setting = std::getenv("FUSILE_SWEEP_STRIDE");
  const int64_t stride = setting == nullptr ? 1021 : std::stoll(setting);
  const Compiled<float> function(GetParam().op);
  std::vector<float> inputs(kBatch);
  for (int64_t bits = 0; bits < int64_t{1} << 32;) {
    for (float& input : inputs) input = std::bit_cast<float>(static_cast<uint32_t>(std::exchange(bits, bits + stride)));
    expect_accurate(function, inputs, std::vector(kBatch, 1.7F));
  }
}

TEST_P(VectorMath, IsAccurateAtRandomFloat32) { expect_accurate_at_random<float>(); }

TEST_P(VectorMath, IsAccurateAtRandomFloat64) { expect_accurate_at_random<double>(); }

TEST_P(VectorMath, IsRoundedCorrectlyAtZerosAndLimits) {
  expect_rounded_at_limits<float>();
  expect_rounded_at_limits<double>();
}

using enum ScalarOp;

INSTANTIATE_TEST_SUITE_P(, VectorMath,
                         testing::ValuesIn(std::vector<Function>{
                             {Exp, expl},
                             {Exp2, exp2l},
                             {Expm1, expm1l},
                             {Log, logl},
                             {Log2, log2l},
                             {Log10, log10l},
                             {Log1p, log1pl},
                             {Erf, erfl},
                             {Erfc, erfcl},
                             {Sin, sinl},
                             {Cos, cosl},
                             {Tan, tanl},
                             {Asin, asinl},
                             {Acos, acosl},
                             {Atan, atanl},
                             {Sinh, sinhl},
                             {Cosh, coshl},
                             {Tanh, tanhl},
                             {Asinh, asinhl},
                             {Acosh, acoshl},
                             {Atanh, atanhl},
                             {Sigmoid, [](long double x) { return 1 / (1 + std::exp(-x)); }},
                             {Rsqrt, [](long double x) { return 1 / std::sqrt(x); }},
                             {Atan2, nullptr, atan2l},
                             {Pow, nullptr, powl, 2},
                             {Rem, nullptr, fmodl, 0}}),
                         [](const auto& test) { return text(fusile::info(test.param.op).name); });

template <class Float>
class ExactResults : public testing::Test {};
using Floats = testing::Types<float, double>;
TYPED_TEST_SUITE(ExactResults, Floats);

TYPED_TEST(ExactResults, PowersOfTheBase) {
  using Values = std::vector<TypeParam>;
  EXPECT_EQ(Compiled<TypeParam>(Log)({1}), Values{0});
  EXPECT_EQ(Compiled<TypeParam>(Log2)({0x1p-149, 0.5, 8, 0x1p127}), (Values{-149, -1, 3, 127}));
  EXPECT_EQ(Compiled<TypeParam>(Log10)({10, 100, 1e3, 1e6, 1e10}), (Values{1, 2, 3, 6, 10}));
  EXPECT_EQ(Compiled<TypeParam>(Exp2)({-149, -1, 3, 127}), (Values{0x1p-149, 0.5, 8, 0x1p127}));
}

TYPED_TEST(ExactResults, WholePowers) {
  std::vector<TypeParam> bases;
  std::vector<TypeParam> exponents;
  std::vector<TypeParam> powers;
  for (int base = 2; base < 1000; ++base) {
    const int64_t limit = int64_t{1} << std::numeric_limits<TypeParam>::digits;
    for (int64_t exponent = 1, power = base; power < limit; ++exponent, power *= base) {
      bases.push_back(static_cast<TypeParam>(base));
      exponents.push_back(static_cast<TypeParam>(exponent));
      powers.push_back(static_cast<TypeParam>(power));
    }
  }
  EXPECT_EQ(Compiled<TypeParam>(Pow)(bases, exponents), powers);
}

/// Users feed these to acos, atanh and logarithms, where one unit too many gives NaN.
TYPED_TEST(ExactResults, BoundedFunctionsStayWithinOne) {
  std::vector<TypeParam> inputs(kBatch);
  for (int i = 0; i < kBatch / 2; ++i) {
    const auto step = static_cast<TypeParam>(i) - kBatch * 0.25F;
    inputs[i] = step / 1024;
    inputs[i + kBatch / 2] = std::numbers::pi_v<TypeParam> / 2 + step * std::numeric_limits<TypeParam>::epsilon();
  }
  for (const ScalarOp op : {Sin, Cos, Tanh, Erf, Sigmoid}) {
    for (const TypeParam output : Compiled<TypeParam>(op)(inputs)) ASSERT_LE(std::abs(output), 1) << info(op).name;
  }
}

}  // namespace
}  // namespace fusile::cpu
