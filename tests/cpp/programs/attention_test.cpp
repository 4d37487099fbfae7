// Attention's forward and backward, on the CPU and on emulated CUDA.
#include <gmock/gmock.h>

#include <deque>
#include <limits>

#include "backend/cpu/target.h"
#include "backend/gpu/nvidia/nvrtc.h"
#include "backend/gpu/target.h"
#include "gpu/emulator/emulator.h"
#include "programs/builder.h"
#include "programs/check.h"
#include "reference/evaluator.h"
#include "reference/random_graph.h"
#include "support/text.h"
#include "testing/random_schedules.h"

namespace fusile {
namespace {

using enum ScalarOp;
using reference::Dice;

enum class Hidden : uint8_t { Nothing, Future, Distant, PastLength, ByData, ForSomeQueries, OutOfReach };

struct Problem {
  DType dtype;
  Hidden hidden;
  bool is_backward;
  Expr queries;
  Expr keys;
  int64_t depth;
  int64_t features;
  bool has_transposed_inputs = false;
  Expr heads = 2;
  bool shares_keys = false;
  bool learns_table = false;
  bool learns_bias = false;
};

class AttentionGraph : public Builder {
 public:
  AttentionGraph(Device device, const Problem& problem)
      : Builder(device), problem_(problem), sizes_{problem.heads, problem.queries, problem.keys} {
    const ValueId queries = matrices(problem.queries, problem.depth);
    const ValueId keys = matrices(problem.keys, problem.depth, problem.shares_keys);
    const ValueId values = matrices(problem.keys, problem.features, problem.shares_keys);
    const ValueId scores = masked(apply(Mul, {wide(product(queries, transposed(keys))), number(0.25)}));
    if (problem.is_backward) {
      // Any numbers of the right size will do for what the forward saves.
      const ValueId gradient = matrices(problem.queries, problem.features);
      const ValueId weights = apply(Exp, {apply(Sub, {scores, apply(Add, {of_queries(), number(4)})})});
      const ValueId centred = apply(Sub, {wide(product(gradient, transposed(values))), of_queries()});
      const ValueId of_scores = narrow(apply(Mul, {weights, centred}));
      output(product(of_scores, keys));
      output(product(transposed(of_scores), queries));
      output(product(transposed(narrow(weights)), gradient));
      if (problem.learns_table) output(by_distance(wide(of_scores)));
      if (problem.learns_bias) output(of_scores);
      return;
    }
    const ValueId largest = reduce(Max, scores, {2});
    const ValueId powers = apply(Exp, {apply(Sub, {scores, broadcast(largest, sizes_)})});
    const ValueId total = reduce(Add, powers, {2});
    output(product(narrow(apply(Div, {powers, broadcast(total, sizes_)})), values));
    output(largest);
    output(total);
  }

 private:
  ValueId wide(ValueId value) { return cast(value, DType::Float32); }
  ValueId narrow(ValueId value) { return cast(value, problem_.dtype); }
  ValueId number(double value) { return constant(value, DType::Float32, device(), sizes_); }
  ValueId transposed(ValueId value) { return permute(value, {0, 2, 1}); }
  ValueId of_queries() { return broadcast(input(DType::Float32, {sizes_[0], sizes_[1], 1}), sizes_); }
  ValueId matrices(const Expr& rows, const Expr& columns, bool is_shared = false) {
    const Expr heads = is_shared ? 1 : sizes_[0];
    const ValueId own = problem_.has_transposed_inputs ? transposed(input(problem_.dtype, {heads, columns, rows}))
                                                       : input(problem_.dtype, {heads, rows, columns});
    return broadcast(own, {sizes_[0], rows, columns});
  }
  ValueId product(ValueId left, ValueId right) {
    const Shape sizes{sizes_[0], (*this)[left].sizes[1], (*this)[right].sizes[2]};
    return add({op::Dot{}, problem_.dtype, device(), sizes, {left, right}});
  }

  ValueId by_distance(ValueId values) {
    const Shape at = index_variables(Role::Dim, sizes_);
    const ValueId table = constant(0.0, DType::Float32, device(), {sizes_[0], 5});
    return scatter(table, values, {iota(mod(at[1] - at[2], 5), device(), sizes_)}, {{at[0], 0}, {1}, false}, Add);
  }

  ValueId masked(ValueId scores) {
    const Shape at = index_variables(Role::Dim, sizes_);
    const auto below = [&](const Expr& left, const Expr& right) {
      return apply(Lt, {iota(left, device(), sizes_), iota(right, device(), sizes_)});
    };
    const auto hiding = [&](ValueId is_hidden, double fill) {
      return apply(Select, {is_hidden, number(fill), scores});
    };
    switch (problem_.hidden) {
      case Hidden::Nothing:
        return scores;
      case Hidden::Future:
        return hiding(below(at[1], at[2]), -std::numeric_limits<double>::infinity());
      case Hidden::Distant:
        return hiding(apply(Or, {below(at[1] + 9, at[2]), below(at[2] + 20, at[1])}), -1e4);
      case Hidden::PastLength:
        return hiding(below(20 * at[0] + 5, at[2]), -1e4);
      case Hidden::ByData:
        return hiding(apply(And, {below(20, at[2]), apply(Lt, {input(DType::Float32, sizes_), number(0.99)})}), -1e4);
      case Hidden::OutOfReach:
        return hiding(below(at[2] + 1000, at[1]), -1e4);
      default:
        return hiding(below(at[1], at[2] + 2), -1e4);
    }
  }

  Problem problem_;
  Shape sizes_;
};

Problem random_problem(int seed) {
  Dice dice(seed);
  const bool is_backward = seed % 5 >= 3;
  const int64_t depth = dice.pick<int64_t>({9, 16, 40});
  const bool has_short_block = seed % 7 == static_cast<int>(Hidden::OutOfReach);
  const auto keys = has_short_block ? 31 : dice.pick<int64_t>({7, 64, 75, 130});
  Problem problem{dice.pick({DType::Float32, DType::BFloat16, DType::BFloat16, DType::Float16}),
                  static_cast<Hidden>(seed % 7),
                  is_backward,
                  is_backward ? dice.between(17, 40) : dice.pick<int64_t>({1, 5, 32, 40}),
                  dice.one_in(3) ? Expr::size(0, {2, 1 << 20}, keys) : keys,
                  depth,
                  dice.pick<int64_t>({1, 35, depth, depth}),
                  dice.one_in(4),
                  2,
                  dice.one_in(3),
                  seed % 5 == 4};
  // With one feature, the backward's second product has no depth.
  problem.learns_bias = is_backward && problem.features > 1;
  return problem;
}

class Attention : public testing::TestWithParam<Device::Kind> {};
INSTANTIATE_TEST_SUITE_P(, Attention, testing::Values(Device::Kind::Cpu, Device::Kind::Cuda));

TEST_P(Attention, IsRightAndStaysWithinItsOperandsUnderAnySchedule) {
  constexpr int kCount = 9;
  const Device device{GetParam()};
  const auto target = device.kind == Device::Kind::Cpu ? cpu::make_target() : gpu::make_emulator();
  std::vector<Graph> graphs;
  std::deque<CheckedProgram> programs;
  for (int seed = 0; seed < kCount; ++seed) {
    graphs.push_back(AttentionGraph(device, random_problem(seed)).finish());
    programs.emplace_back(graphs.back(), seed % 4 == 0 ? target : with_random_schedules(target, seed, "attention"),
                          FusionPolicy(), Matmul::Generated);
  }
  for (int seed = 0; seed < kCount; ++seed) {
    SCOPED_TRACE(text("seed ", seed, programs[seed].description()));
    EXPECT_THAT(programs[seed].description(), testing::HasSubstr("nested add"));
    Dice dice(seed);
    const Problem problem = random_problem(seed);
    const reference::Numbers symbols{problem.keys.hint()};
    const std::vector<reference::Tensor> inputs = reference::random_inputs(graphs[seed], symbols, dice);
    for (const reference::Tensor& input : inputs) {
      reference::for_each_index(input.sizes,
                                [&](const reference::Numbers& index) { input.set(index, dice.between(-8, 8) / 8.0); });
    }
    FencedHost host(2, seed % 2 == 0 ? FencedBlock::Side::Front : FencedBlock::Side::Back);
    const CheckedProgram::Run actual = programs[seed].run(host, inputs, symbols);
    reference::Outcome expected = reference::run(graphs[seed], inputs, symbols);
    // The softmax and its product are one composite, which rounds the weights before they are normalised. Each side
    // may be half a place off in a weight and in the result, and no value is above 1.
    const double place = problem.dtype == DType::BFloat16 ? 0x1p-7 : problem.dtype == DType::Float16 ? 0x1p-10 : 0;
    for (reference::Element& element : expected.outputs[0].elements) element.error += problem.is_backward ? 0 : place;
    for (size_t i = 0; i < actual.outputs.size(); ++i)
      EXPECT_EQ(mismatch(expected.outputs[i], actual.outputs[i]), "") << "output " << i;
  }
}

TEST(AttentionOnAGpu, CompilesToFewKernelsForHopper) {
  const Device device{Device::Kind::Cuda};
  const gpu::GpuInfo hopper{90, 132, 2048, 1e9, 3e12, 4096, 227 << 10};
  const auto count_launches = [&](const Problem& problem) {
    int launches = 0;
    const auto compile = [&](const std::string& source) { return gpu::compile_module(source, hopper.architecture); };
    const auto load = [&](const std::string& /*code*/, const std::vector<gpu::Entry>& entries) {
      launches += static_cast<int>(entries.size());
      return gpu::Module();
    };
    const CheckedProgram program(AttentionGraph(device, problem).finish(),
                                 std::make_shared<gpu::GpuTarget>(hopper, compile, load), {}, Matmul::Generated);
    return launches;
  };
  const Expr length = Expr::size(0, {2, 1 << 20}, 2048);
  EXPECT_EQ(count_launches({DType::BFloat16, Hidden::Future, false, 2048, 2048, 64, 64, false, 64}), 1);
  EXPECT_EQ(count_launches({DType::Float16, Hidden::Distant, true, length, length, 64, 64, false, 64}), 2);
  // Zeros, and then a third kernel of attention.
  EXPECT_EQ(count_launches({DType::BFloat16, Hidden::Future, true, 512, 512, 64, 64, false, 64, false, false, true}),
            4);
  // Its keys are shared out.
  EXPECT_EQ(count_launches({DType::BFloat16, Hidden::PastLength, false, 4, 8192, 128, 128, false, 64}), 2);
}

}  // namespace
}  // namespace fusile
