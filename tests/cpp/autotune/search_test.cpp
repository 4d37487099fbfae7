#include <gmock/gmock.h>

#include "autotune/autotune.h"
#include "autotune/benchmark_inputs.h"
#include "compile.h"
#include "fuse/planning.h"
#include "runtime/plain_host.h"
#include "support/error.h"

namespace fusile::autotune {
namespace {

using test::kernels;
using test::Planning;
using testing::IsEmpty;

const CompileOptions kNative{native_target};

/// Compiles and runs nothing: a side takes what `seconds` says of its calls.
class PretendTimer final : public Timer {
 public:
  explicit PretendTimer(std::function<double(const TimedKernel&)> seconds) : seconds_(std::move(seconds)) {}

  void prepare(std::span<const Comparison> /*comparisons*/, const Interruption& /*interruption*/) override {}
  Sampler start(const Comparison& comparison) override {
    ++comparisons;
    return [this, &comparison](int side) {
      double total = 0;
      for (const TimedKernel& call : comparison[side].calls)
        total += static_cast<double>(call.count()) * seconds_(call);
      return total;
    };
  }

  int comparisons = 0;

 private:
  std::function<double(const TimedKernel&)> seconds_;
};

const Body& body_of(const TimedKernel& call) { return call.instance->bundle.families[0].body; }

int64_t count_of(const TimedKernel& call, ScalarOp op) {
  return std::ranges::count_if(body_of(call).terms, [&](const Term& term) {
    return term.as<term::Apply>() && term.as<term::Apply>()->op == op;
  });
}

/// Softmaxes with a library call after each.
Graph layers(int count) {
  Planning graph;
  ValueId x = graph.input({512, 1024});
  for (int i = 0; i < count; ++i) x = graph.library(graph.softmax(x, 1));
  graph.output(x);
  return std::move(graph).finish();
}

Plan tuned(const Graph& graph, const Settings& settings) {
  Replay result = replay(graph, kNative, search(graph, kNative, settings), settings.model);
  EXPECT_THAT(result.unapplied, IsEmpty());
  return std::move(result.plan);
}

TEST(Search, SplitsWhatIsMeasuredToBeFasterApart) {
  PretendTimer timer([](const TimedKernel& call) { return std::pow(body_of(call).terms.size(), 3); });
  ASSERT_EQ(kernels(make_plan(layers(1), kNative)).size(), 1);
  EXPECT_GT(kernels(tuned(layers(1), {60, &timer})).size(), 1);
}

TEST(Search, FusesWhatIsMeasuredToBeFasterTogether) {
  PretendTimer timer([](const TimedKernel&) { return 1; });
  const FusionPolicy::ForcedChoices never{false, false};
  ASSERT_GE(kernels(replay(layers(1), kNative, {}, never).plan).size(), 4);
  EXPECT_EQ(kernels(tuned(layers(1), {.seconds = 60, .timer = &timer, .model = never})).size(), 1);
}

TEST(Search, StoresOrRecomputesAsMeasured) {
  Planning builder;
  const ValueId shared = builder.apply(ScalarOp::Tanh, {builder.input({256, 256})});
  builder.output(builder.binary(ScalarOp::Add, shared, builder.permute(shared, {1, 0})));
  const Graph graph = std::move(builder).finish();
  for (const bool starts_together : {false, true}) {
    PretendTimer costly_math([](const TimedKernel& call) { return 1 + 10 * count_of(call, ScalarOp::Tanh); });
    PretendTimer costly_launches([](const TimedKernel&) { return 1; });
    const FusionPolicy::ForcedChoices model{starts_together, starts_together};
    EXPECT_EQ(kernels(tuned(graph, {.seconds = 60, .timer = &costly_math, .model = model})).size(), 2);
    EXPECT_EQ(kernels(tuned(graph, {.seconds = 60, .timer = &costly_launches, .model = model})).size(), 1);
  }
}

TEST(Search, FollowsTheTimerThroughSeveralChangesOfASchedule) {
  PretendTimer timer([](const TimedKernel& call) {
    const auto knobs = call.instance->schedule(call.changes).value().knobs;
    return 10 + knobs.at("unroll") * 5;
  });
  const Graph graph = layers(1);
  const auto unroll = [&](const Plan& plan) {
    const TimedKernel call = kernels_of(plan, native_target).calls.at(0);
    return call.instance->schedule(call.changes).value().knobs.at("unroll");
  };
  ASSERT_EQ(unroll(make_plan(graph, kNative)), 4);
  EXPECT_EQ(unroll(tuned(graph, {60, &timer})), 1);
}

TEST(Search, KeepsTheModelsChoiceWithinTheMargin) {
  PretendTimer timer([](const TimedKernel& call) { return call.changes.empty() ? 1 : 0.97; });
  EXPECT_THAT(search(layers(1), kNative, {60, &timer}), IsEmpty());
  EXPECT_GT(timer.comparisons, 5);
}

TEST(Search, TimesEqualLayersOnce) {
  PretendTimer few([](const TimedKernel&) { return 1; });
  PretendTimer many([](const TimedKernel&) { return 1; });
  search(layers(2), kNative, {60, &few});
  search(layers(12), kNative, {60, &many});
  EXPECT_EQ(many.comparisons, few.comparisons);
}

TEST(Search, DropsACandidateThatFailsAndSaysWhy) {
  PretendTimer timer(
      [](const TimedKernel& call) { return call.changes.empty() ? 1 : throw Error("too many registers"); });
  std::set<std::string> failures;
  const auto note = [&](const Measurement& measurement) { failures.insert(measurement.failure); };
  EXPECT_THAT(search(layers(1), kNative, {.seconds = 60, .timer = &timer, .on_measured = note}), IsEmpty());
  EXPECT_THAT(failures, testing::ElementsAre("", "too many registers"));
}

TEST(Search, StartsNothingWithoutTime) {
  PretendTimer timer([](const TimedKernel&) { return 1; });
  EXPECT_THAT(search(layers(1), kNative, {0, &timer}), IsEmpty());
  EXPECT_EQ(timer.comparisons, 0);
}

TEST(Search, TriesRealSchedulesForAHorizontalGroup) {
  Planning graph;
  for (const int64_t rows : {100, 200, 300, 400}) graph.output(graph.apply(ScalarOp::Exp, {graph.input({rows, 64})}));
  const TimedKernel call = kernels_of(make_plan(std::move(graph).finish(), kNative), native_target).calls.at(0);
  ASSERT_EQ(call.instance->schedule().value().kind, "horizontal");
  const std::vector<std::string> moves = call.instance->further_changes("");
  EXPECT_THAT(moves, testing::Contains(testing::StartsWith("grain=")));
  EXPECT_THAT(moves, testing::Each(testing::Not(testing::HasSubstr(" ")))) << "each changes one knob";
}

TEST(Replay, FindsAMoveWhoseOtherKnobsCameFromOtherCaches) {
  const TimedKernel call = kernels_of(make_plan(layers(1), kNative), native_target).calls.at(0);
  EXPECT_EQ(call.instance->schedule("across=1 columns=1024 grain=7 keep_bytes=0").value().knobs.at("across"), 1);
}

TEST(Replay, IgnoresAScheduleThatIsNotOnOffer) {
  const std::string id = kernels_of(make_plan(layers(1), kNative), native_target).calls.at(0).id;
  const Decisions decisions{{id, {"", "lanes=3"}}};
  const Replay result = replay(layers(1), kNative, decisions);
  EXPECT_EQ(result.unapplied, decisions);
  EXPECT_EQ(kernels_of(result.plan, native_target).calls.at(0).changes, "");
}

TEST(Race, IsNotSwayedByOneLuckySampleOrByDrift) {
  int calls = 0;
  EXPECT_FALSE(measure_pair([&](int side) { return side == 1 && ++calls == 1 ? 0.1 : 1; }).candidate_wins);
  double drifting = 1;
  EXPECT_FALSE(measure_pair([&](int) { return drifting *= 0.9; }).candidate_wins);
  EXPECT_TRUE(measure_pair([&](int side) { return side == 0 ? 1 : ++calls % 7 == 0 ? 5 : 0.9; }).candidate_wins);
}

Candidate rows_picked_by(const std::function<ValueId(Planning&, ValueId)>& transform) {
  Planning graph;
  const ValueId table = graph.input({7, 64});
  const ValueId ids = graph.GraphBuilder::input(1, DType::Int64, {}, {1000, 1}, {1, 1});
  const Shape sizes{1000, 64};
  graph.output(graph.gather(table, {graph.broadcast(transform(graph, ids), sizes)},
                            {{0, index_variables(Role::Dim, sizes)[1]}, {0}, false}));
  return kernels_of(make_plan(std::move(graph).finish(), kNative), native_target);
}

TEST(BenchmarkInputs, HoldsIndicesThatAreValidAndVaried) {
  const Candidate side = rows_picked_by([](Planning&, ValueId ids) { return ids; });
  PlainHost host;
  BenchmarkInputs scratch(host);
  const std::vector<void*> pointers = scratch.provide({side, side})[0].at(0).at(0).at(0);
  const std::vector<Place>& buffers = side.calls.at(0).launches.at(0);
  const auto* ids = static_cast<const int64_t*>(
      pointers.at(std::ranges::find(buffers, DType::Int64, &Place::dtype) - buffers.begin()));
  EXPECT_THAT(std::set(ids, ids + 1000), testing::ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST(DeviceTimer, RepeatsBothSidesEquallyOften) {
  struct CountingHost final : PlainHost {
    int thread_count() override { return ++launches, 1; }
    int launches = 0;
  } host;
  const auto softmax_of = [](int64_t rows) {
    Planning graph;
    graph.output(graph.softmax(graph.input({rows, 1024}), 1));
    return kernels_of(replay(std::move(graph).finish(), kNative, {}).plan, native_target);
  };
  const Comparison comparison{softmax_of(64), softmax_of(512)};
  const std::unique_ptr<Timer> timer = make_device_timer(host);
  timer->prepare({&comparison, 1}, [] {});
  const Timer::Sampler sample = timer->start(comparison);
  const auto launches_in_a_sample = [&](int side) {
    host.launches = 0;
    sample(side);
    return host.launches;
  };
  EXPECT_GT(launches_in_a_sample(0), 1);
  EXPECT_EQ(launches_in_a_sample(0), launches_in_a_sample(1));
}

TEST(DeviceTimer, DoesNotFaultOnAnIndexThatIsComputedFromMadeUpData) {
  const Candidate side = rows_picked_by([](Planning& graph, ValueId ids) { return graph.apply(ScalarOp::Neg, {ids}); });
  const Comparison comparison{side, side};
  PlainHost host(2);
  const std::unique_ptr<Timer> timer = make_device_timer(host);
  timer->prepare({&comparison, 1}, [] {});
  EXPECT_GT(timer->start(comparison)(1), 0);
}

}  // namespace
}  // namespace fusile::autotune
