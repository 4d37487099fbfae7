// Shapes of program that random graphs seldom reach, on the CPU and on emulated CUDA.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "backend/cpu/target.h"
#include "backend/gpu/nvidia/nvrtc.h"
#include "backend/gpu/target.h"
#include "gpu/emulator/emulator.h"
#include "programs/builder.h"
#include "programs/check.h"
#include "programs/schedule_log.h"
#include "reference/random_graph.h"
#include "support/text.h"
#include "testing/random_schedules.h"

namespace fusile {
namespace {

using reference::Dice;

DType any_dtype(Dice& dice) {
  return dice.pick({DType::Float32, DType::BFloat16, DType::UInt8, DType::Bool, DType::Float64});
}

/// [features, depth], from codes of 8 bits or of 4, with a zero point and a scale for each group.
ValueId quantised_weight(Builder& graph, Dice& dice, DType dtype, const Shape& groups, bool has_nibbles) {
  using enum ScalarOp;
  const Device device = graph.device();
  const Shape bytes{groups[0], groups[1], groups[2], 1};
  ValueId codes = graph.input(dice.one_in(3) ? DType::Int8 : DType::UInt8, bytes);
  const auto with = [&](ScalarOp op, int64_t number) {
    return graph.apply(op, {codes, graph.constant(number, graph[codes].dtype, device, bytes)});
  };
  if (has_nibbles) codes = graph.cat({with(And, 15), with(Shr, 4)}, 3);
  const Shape sizes = graph[codes].sizes;
  const ValueId zero = graph.constant(dice.one_in(2) ? 8.0 : 0.3, DType::Float32, device, sizes);
  const ValueId wide = graph.cast(graph.cast(codes, dtype), DType::Float32);
  const ValueId centred = graph.cast(graph.apply(dice.one_in(2) ? Sub : Add, {wide, zero}), dtype);
  const ValueId weight = graph.cast(graph.times(centred, graph.input(dtype, {groups[0], groups[1], 1, 1})), dtype);
  return graph.reshape(weight, {groups[0], groups[1] * groups[2] * (has_nibbles ? 2 : 1)});
}

/// A few rows, perhaps after a norm, times several weights of equal or unequal widths.
Graph gemvs(Dice& dice, Device device) {
  Builder graph(device);
  const DType dtype = dice.pick({DType::Float32, DType::BFloat16, DType::Float16});
  const int64_t rows = dice.pick({1, 1, 2, 5, 11});
  const int64_t groups = dice.between(1, 5);
  const int64_t length = dice.pick({16, 32, 19});
  const bool has_nibbles = dice.one_in(2);
  const int64_t depth = groups * length * (has_nibbles ? 2 : 1);
  ValueId x = graph.input(dtype, {rows, depth});
  if (dice.one_in(2))
    x = graph.cast(graph.times(x, graph.reduce(ScalarOp::Max, graph.cast(x, DType::Float32), {1})), dtype);
  for (int count = dice.between(1, 3); count > 0; --count) {
    const int64_t features = dice.pick({16, 16, 37});
    const ValueId weight =
        dice.one_in(4)
            ? graph.input(dtype, {depth, features})
            : graph.permute(quantised_weight(graph, dice, dtype, {features, groups, length}, has_nibbles), {1, 0});
    graph.output(graph.add({op::Dot{}, dtype, device, {rows, features}, {x, weight}}));
  }
  return std::move(graph).finish();
}

/// A permutation with a broadcast on each side of it, and an output in each layout.
Graph permutation(Dice& dice, Device device) {
  Shape sizes;
  while (sizes.empty() || element_count(sizes).hint() > 6000) {
    sizes.resize(dice.between(2, 5));
    for (Expr& size : sizes) size = dice.pick({2, 3, 4, 5, 8, 12, 17, 32, 40, 64, 67});
  }
  std::vector<int> order;
  while (std::ranges::is_sorted(order)) order = dice.permutation(sizes.size());

  Builder graph(device);
  const auto broadcast_operand = [&](Shape shape) {
    for (Expr& size : shape) size = dice.one_in(2) ? 1 : size;
    return graph.input(DType::Float32, shape);
  };
  ValueId x = graph.input(any_dtype(dice), sizes);
  if (dice.one_in(2)) x = graph.times(x, broadcast_operand(sizes));
  ValueId y = graph.permute(x, order);
  const Shape permuted = graph[y].sizes;
  if (dice.one_in(2)) y = graph.times(y, broadcast_operand(permuted));
  if (dice.one_in(2)) y = graph.times(y, graph.input(any_dtype(dice), permuted));
  graph.output(y);
  std::vector<int> inverse(order.size());
  for (int i = 0; i < order.size(); ++i) inverse[order[i]] = i;
  if (dice.one_in(3)) graph.output(graph.permute(graph.times(y, y), inverse));
  return std::move(graph).finish();
}

/// A cat of slices of many widths and two dtypes, and some look-alikes of different lengths.
Graph pieces(Dice& dice, Device device) {
  Builder graph(device);
  const int64_t rows = dice.between(1, 70);
  const int64_t step = dice.one_in(2) ? 1 : 4;
  const std::array sources{graph.input(DType::Float32, {rows, 96}), graph.input(any_dtype(dice), {rows, 80})};
  std::vector<ValueId> slices;
  for (int64_t count = dice.between(5, 12); count > 0; --count) {
    const ValueId source = sources[dice.between(0, 1)];
    slices.push_back(
        graph.cast(graph.slice(source, 1, step * dice.between(0, 9), step * dice.between(1, 9), 1), DType::Float32));
  }
  graph.output(graph.cat(slices, 1));
  for (int i = 0; i < 5; ++i) {
    const ValueId x = graph.input(DType::Float32, {dice.between(2, 300), 5});
    const ValueId scaled = graph.times(x, graph.constant(-0.3 * i, DType::Float32, device, {}));
    graph.output(scaled);
    graph.output(graph.reduce(ScalarOp::Max, graph.input(DType::Float32, {i + 2, 40}), {1}));
  }
  return std::move(graph).finish();
}

/// The backward of a norm in small: a row's sum goes back into the row, and the columns are totalled.
Graph rows_and_columns(Dice& dice, Device device) {
  Builder graph(device);
  const Shape sizes{dice.pick({2, 7, 40}), dice.pick({1, 3}), dice.pick({5, 32, 200, 1100})};
  const ValueId x = graph.cast(graph.input(any_dtype(dice), sizes), DType::Float32);
  const ValueId product = graph.times(x, graph.input(DType::Float32, sizes));
  const ValueId scaled = graph.times(x, graph.reduce(ScalarOp::Max, product, {2}));
  graph.output(scaled);
  graph.output(graph.reduce(ScalarOp::Add, product, {0, 1}));
  graph.output(graph.reduce(ScalarOp::Min, scaled, {0, 1}));
  return std::move(graph).finish();
}

/// Rows that some schedules hold, and others sum online.
Graph softmax(Dice& dice, Device device) {
  Builder graph(device);
  const Shape sizes{dice.pick({1, 6}), dice.pick({30, 256, 3001})};
  const ValueId x = graph.input(DType::Float32, sizes);
  const ValueId largest = graph.broadcast(graph.reduce(ScalarOp::Max, x, {1}), sizes);
  const ValueId powers = graph.apply(ScalarOp::Exp, {graph.apply(ScalarOp::Sub, {x, largest})});
  graph.output(graph.apply(ScalarOp::Div, {powers, graph.broadcast(graph.reduce(ScalarOp::Add, powers, {1}), sizes)}));
  return std::move(graph).finish();
}

/// Kernels of every schedule, each beside its like.
Graph duplicate_outputs(Dice& dice, Device device) {
  return reference::twice(dice.pick({softmax, softmax, softmax, permutation, rows_and_columns})(dice, device));
}

class BothTargets : public testing::TestWithParam<Device::Kind> {
 protected:
  /// All programs are compiled before any runs, which lets the emulator compile them at once.
  static void check(Graph (*make)(Dice&, Device), int count, const std::string& kind) {
    const Device device{GetParam()};
    const auto target = device.kind == Device::Kind::Cpu ? cpu::make_target() : gpu::make_emulator();
    ScheduleLog log;
    std::vector<Graph> graphs;
    std::deque<CheckedProgram> programs;
    for (int seed = 0; seed < count; ++seed) {
      Dice dice(seed);
      graphs.push_back(make(dice, device));
      programs.emplace_back(graphs.back(),
                            make_logged(seed % 3 == 0 ? target : with_random_schedules(target, seed, kind), log));
    }
    for (const bool is_rehearsal : {true, false}) {
      log.is_rehearsal = is_rehearsal;
      for (int seed = 0; seed < count; ++seed) {
        SCOPED_TRACE(text("seed ", seed, '\n', graphs[seed]));
        Dice dice(seed);
        FencedHost host(3, seed % 4 == 1 ? FencedBlock::Side::Back : FencedBlock::Side::Front);
        const auto inputs = reference::random_inputs(graphs[seed], {}, dice);
        if (is_rehearsal) {
          programs[seed].run(host, inputs);
        } else {
          programs[seed].check(host, inputs);
        }
      }
    }
    EXPECT_TRUE(log.has_run(kind));
  }
};
INSTANTIATE_TEST_SUITE_P(, BothTargets, testing::Values(Device::Kind::Cpu, Device::Kind::Cuda));

TEST_P(BothTargets, TilePermutations) { check(permutation, 48, "transpose"); }
TEST_P(BothTargets, BundlePiecesAndLookAlikes) { check(pieces, 12, "horizontal"); }
TEST_P(BothTargets, BundleTwinsOfEverySchedule) { check(duplicate_outputs, 48, "horizontal"); }

TEST_P(BothTargets, TotalColumnsInThePassOverRows) { check(rows_and_columns, 24, "reduction"); }
TEST_P(BothTargets, MultiplyFewRowsByQuantisedWeights) { check(gemvs, 30, "gemv"); }
TEST_P(BothTargets, SumSoftmaxOnline) { check(softmax, 18, "reduction"); }

TEST_P(BothTargets, ScheduleColumnSumsOfAnEmptyBatch) {
  Builder graph({GetParam()});
  graph.output(graph.reduce(ScalarOp::Add, graph.input(DType::Float32, {Expr::size(0, {0, 100}, 0), 5, 70}), {1}));
  const Graph sums = std::move(graph).finish();
  const CheckedProgram program(sums, GetParam() == Device::Kind::Cpu ? cpu::make_target() : gpu::make_emulator());
  Dice dice(0);
  for (const int64_t batch : {0, 16}) {
    FencedHost host(1, FencedBlock::Side::Front);
    program.check(host, reference::random_inputs(sums, std::array{batch}, dice), {batch});
  }
}

TEST(TilesAndBundles, ReductionsShareALaunchUnderEachOfTheirSchedules) {
  const Device device{Device::Kind::Cuda};
  Builder graph(device);
  const ValueId x = graph.input(DType::Float32, {3, 1200});
  graph.output(graph.times(x, graph.reduce(ScalarOp::Max, x, {1})));
  const Graph pair = reference::twice(std::move(graph).finish());
  const auto emulator = gpu::make_emulator();
  ScheduleLog log;
  std::deque<CheckedProgram> programs;
  for (int seed = 0; seed < 64; ++seed)
    programs.emplace_back(pair, make_logged(with_random_schedules(emulator, seed), log));
  Dice dice(0);
  for (const CheckedProgram& program : programs) {
    FencedHost host(1, FencedBlock::Side::Front);
    program.check(host, reference::random_inputs(pair, {}, dice));
  }
  EXPECT_TRUE(log.has_run("horizontal cluster"));
  EXPECT_TRUE(log.untried().empty());
}

/// For a chain of three GEMVs on a GPU that can start kernels early: which of their launches do.
std::vector<bool> early_launches(const std::function<ValueId(Builder&, ValueId)>& last_weight) {
  Builder graph({Device::Kind::Cuda});
  const auto product = [&](ValueId x, ValueId weight) {
    return graph.add({op::Dot{}, DType::Float32, graph.device(), {1, 2048}, {x, graph.permute(weight, {1, 0})}});
  };
  ValueId x = graph.input(DType::Float32, {1, 2048});
  for (int i = 0; i < 2; ++i) x = product(x, graph.input(DType::Float32, {2048, 2048}));
  graph.output(product(x, last_weight(graph, graph.input(DType::Float32, {2048, 2048}))));
  const Graph chain = std::move(graph).finish();

  std::vector<bool> launches;
  const auto load = [&](const std::string& /*code*/, const std::vector<gpu::Entry>& entries) -> gpu::Module {
    return [&launches, entries](int entry, unsigned, unsigned, void**, void*, bool early) {
      if (entries[entry].name.starts_with("fusile_gemv")) launches.push_back(early);
    };
  };
  gpu::GpuInfo hopper{90, 132, 2048, 1e9, 3e12};
  hopper.starts_kernels_early = true;
  Dice dice(0);
  FencedHost host(1, FencedBlock::Side::Front);
  CheckedProgram(chain, std::make_shared<gpu::GpuTarget>(hopper, std::identity(), load))
      .run(host, reference::random_inputs(chain, {}, dice));
  return launches;
}

TEST(Gemvs, StartEarlyOnlyWhereNothingCanBeWritingTheWeight) {
  EXPECT_EQ(early_launches([](Builder&, ValueId weight) { return weight; }), (std::vector{false, true, true}));
  const auto computed = [](Builder& graph, ValueId weight) {
    return graph.add({op::Scan{ScalarOp::Add, 1}, DType::Float32, graph.device(), {2048, 2048}, {weight}});
  };
  EXPECT_FALSE(early_launches(computed).at(2));
  const auto overwritten = [](Builder& graph, ValueId weight) {
    graph.signature().mutations.push_back({weight, graph.input(DType::Float32, {2048, 2048})});
    return weight;
  };
  EXPECT_FALSE(early_launches(overwritten).at(2));
}

TEST(TilesAndBundles, CompileForEveryArchitecture) {
  for (const int architecture : {75, 80, 90}) {
    const auto compile = [&](const std::string& source) { return gpu::compile_module(source, architecture); };
    const auto load = [](const std::string& code, const std::vector<gpu::Entry>& /*entries*/) {
      EXPECT_FALSE(code.empty());
      return gpu::Module();
    };
    const auto target =
        std::make_shared<gpu::GpuTarget>(gpu::GpuInfo{architecture, 2, 64, 1e11, 3e12, 32764}, compile, load);
    for (int seed = 0; seed < 4; ++seed) {
      Dice dice(architecture + seed);
      EXPECT_NO_THROW(CheckedProgram((seed % 2 == 0 ? pieces : permutation)(dice, {Device::Kind::Cuda}), target));
      EXPECT_NO_THROW(CheckedProgram(gemvs(dice, {Device::Kind::Cuda}), with_random_schedules(target, seed)));
    }
  }
}

}  // namespace
}  // namespace fusile
