#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numbers>
#include <utility>
#include <vector>

#include "cpu/kernel_runner.h"
#include "support/text.h"

namespace fusile::cpu {
namespace {

constexpr int64_t kBatch = 1 << 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// `op` of kBatch float32 values.
class Compiled {
 public:
  explicit Compiled(ScalarOp op) {
    Body body{.axes = {{kBatch}}, .buffers = {{DType::Float32, kBatch}, {DType::Float32, kBatch, true}}};
    body.terms = {{term::Load{0, body.variable(0)}, DType::Float32, {}, kNoTerm, 1},
                  {term::Apply{op}, DType::Float32, {0}, kNoTerm, 1}};
    body.stores = {{1, body.variable(0), 1, 1}};
    const Facts facts{.alignments = {4, 4}};
    const auto target = make_target();
    kernel_ = target->compile(body, facts, target->choose(body, facts));
  }

  std::vector<float> operator()(std::vector<float> inputs) const {
    const size_t count = inputs.size();
    inputs.resize(kBatch);
    std::vector<float> outputs(kBatch);
    SerialLauncher launcher(1);
    kernel_->run(std::vector<void*>{inputs.data(), outputs.data()}, {}, launcher);
    outputs.resize(count);
    return outputs;
  }

 private:
  std::unique_ptr<Kernel> kernel_;
};

/// Infinite if `actual` has the wrong sign, or is not the NaN or infinity that `exact` rounds to.
double error_in_ulps(float actual, double exact) {
  if (std::isnan(exact) || std::isnan(actual)) return std::isnan(exact) && std::isnan(actual) ? 0 : kInfinity;
  if (std::signbit(actual) != std::signbit(exact)) return kInfinity;
  if (std::isinf(static_cast<float>(exact))) return std::isinf(actual) ? 0 : kInfinity;
  return std::ldexp(std::abs(actual - exact), 23 - std::max(std::ilogb(exact), -126));
}

struct Function {
  ScalarOp op;
  double (*exact)(double);
};

class VectorMath : public testing::TestWithParam<Function> {};

/// FUSILE_SWEEP_STRIDE=1 tries every float32.
TEST_P(VectorMath, IsWithinFourUlps) {
  const char* setting = std::getenv("FUSILE_SWEEP_STRIDE");
  const int64_t stride = setting == nullptr ? 1021 : std::stoll(setting);
  const Compiled function(GetParam().op);
  double worst = 0;
  float worst_input = 0;
  std::vector<float> inputs(kBatch);
  for (int64_t bits = 0; bits < int64_t{1} << 32;) {
    for (float& input : inputs) input = std::bit_cast<float>(static_cast<uint32_t>(std::exchange(bits, bits + stride)));
    const std::vector<float> outputs = function(inputs);
    for (int64_t i = 0; i < kBatch; ++i) {
      const double error = error_in_ulps(outputs[i], GetParam().exact(inputs[i]));
      if (error > worst) std::tie(worst, worst_input) = std::pair(error, inputs[i]);
    }
  }
  RecordProperty("worst_ulps", std::to_string(worst));
  EXPECT_LE(worst, 4) << "at " << std::hexfloat << worst_input;
}

TEST_P(VectorMath, IsExactAtZerosAndLimits) {
  const std::vector<float> inputs{0.0F, -0.0F, kInfinity, -kInfinity, std::nanf(""), -std::nanf("")};
  const std::vector<float> outputs = Compiled(GetParam().op)(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    EXPECT_EQ(error_in_ulps(outputs[i], GetParam().exact(inputs[i])), 0) << inputs[i] << " gives " << outputs[i];
  }
}

INSTANTIATE_TEST_SUITE_P(, VectorMath,
                         testing::Values(Function{ScalarOp::Exp, std::exp}, Function{ScalarOp::Exp2, std::exp2},
                                         Function{ScalarOp::Expm1, std::expm1}, Function{ScalarOp::Log, std::log},
                                         Function{ScalarOp::Log2, std::log2}, Function{ScalarOp::Log10, std::log10},
                                         Function{ScalarOp::Log1p, std::log1p}, Function{ScalarOp::Tanh, std::tanh},
                                         Function{ScalarOp::Erf, std::erf}, Function{ScalarOp::Sin, std::sin},
                                         Function{ScalarOp::Cos, std::cos},
                                         Function{ScalarOp::Sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
                                         Function{ScalarOp::Rsqrt, [](double x) { return 1 / std::sqrt(x); }}),
                         [](const auto& test) { return text(fusile::info(test.param.op).name); });

TEST(ExactResults, PowersOfTheBase) {
  EXPECT_EQ(Compiled(ScalarOp::Log)({1}), std::vector<float>{0});
  EXPECT_EQ(Compiled(ScalarOp::Log2)({0x1p-149, 0.5, 8, 0x1p127}), (std::vector<float>{-149, -1, 3, 127}));
  EXPECT_EQ(Compiled(ScalarOp::Log10)({10, 100, 1e3, 1e6, 1e10}), (std::vector<float>{1, 2, 3, 6, 10}));
  EXPECT_EQ(Compiled(ScalarOp::Exp2)({-149, -1, 3, 127}), (std::vector<float>{0x1p-149, 0.5, 8, 0x1p127}));
}

/// Users feed these to acos, atanh and logarithms, where one unit too many gives NaN.
TEST(ExactResults, BoundedFunctionsStayWithinOne) {
  std::vector<float> inputs(kBatch);
  for (int i = 0; i < kBatch / 2; ++i) {
    const auto step = static_cast<float>(i) - kBatch * 0.25F;
    inputs[i] = step / 1024;
    inputs[i + kBatch / 2] = std::numbers::pi_v<float> / 2 + step * 0x1p-23F;
  }
  for (const ScalarOp op : {ScalarOp::Sin, ScalarOp::Cos, ScalarOp::Tanh, ScalarOp::Erf, ScalarOp::Sigmoid}) {
    for (const float output : Compiled(op)(inputs)) ASSERT_LE(std::abs(output), 1) << info(op).name;
  }
}

}  // namespace
}  // namespace fusile::cpu
