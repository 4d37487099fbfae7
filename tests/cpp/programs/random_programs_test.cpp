// Random graphs through fusion, a back end and the runtime, against the reference evaluator.
//
// FUSILE_TEST_GRAPHS sets how many graphs each test runs, and FUSILE_TEST_SEED the seed of the first.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <optional>

#include "backend/cpu/target.h"
#include "gpu/emulator/emulator.h"
#include "programs/check.h"
#include "programs/library_calls.h"
#include "programs/schedule_log.h"
#include "reference/random_graph.h"
#include "support/text.h"
#include "testing/random_schedules.h"

namespace fusile {
namespace {

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : otherwise;
}

/// One graph, run once as it was compiled for, and once at other addresses and sizes.
class Trial {
 public:
  Trial(int seed, Device device, bool has_products)
      : seed_(seed), sample_(reference::random_graph(seed, device, identity_calls(), has_products)) {}

  void rehearse(const std::shared_ptr<const Target>& target, ScheduleLog& log) {
    attempt([&] {
      program_.emplace(sample_.graph, make_logged(with_random_schedules(target, seed_), log), policy(target));
    });
    for_each_run(
        [&](FencedHost& host, const auto& inputs, const auto& symbols) { program_->run(host, inputs, symbols); });
  }

  void check() const {
    for_each_run(
        [&](FencedHost& host, const auto& inputs, const auto& symbols) { program_->check(host, inputs, symbols); });
  }

 private:
  /// For a third of the graphs, some of the cost model's answers are reversed, as tuning might do.
  FusionPolicy policy(const std::shared_ptr<const Target>& target) const {
    if (seed_ % 3 != 0) return {};
    reference::Dice dice(seed_);
    Decisions decisions;
    for (int round = 0; round < 3; ++round) {
      FusionPolicy asked(decisions, {}, {});
      make_plan_with(asked, sample_.graph, {[&](Device) { return with_random_schedules(target, seed_); }});
      for (const auto& [id, choice] : asked.choices()) {
        decisions.try_emplace(id, Decision{"", FusionPolicy::label(choice.kind, dice.between(0, 2) > 0)});
      }
    }
    return {decisions, {}, {}};
  }

  void attempt(const auto& work) const {
    std::clog << "seed " << seed_ << '\r';  // a stray access stops the process
    SCOPED_TRACE(text("seed ", seed_, "\n", sample_.graph));
    EXPECT_NO_THROW(work());
  }

  void for_each_run(const auto& run) const {
    if (!program_) return;
    reference::Dice dice(seed_);
    for (const auto side : {FencedBlock::Side::Front, FencedBlock::Side::Back}) {
      const bool is_example = side == FencedBlock::Side::Front;
      const auto symbols = is_example ? reference::hints_of(sample_.symbols) : random_values(sample_.symbols, dice);
      SCOPED_TRACE(text(is_example ? "aligned" : "misaligned", ", sizes [", join(symbols), "]"));
      FencedHost host(dice.between(1, 3), side);
      attempt([&] { run(host, random_inputs(sample_.graph, symbols, dice), symbols); });
    }
  }

  int seed_;
  reference::RandomGraph sample_;
  std::optional<CheckedProgram> program_;
};

/// Graphs are rehearsed in batches, since the CUDA emulator compiles many kernels at once much faster than one by one.
void check_random_graphs(const std::shared_ptr<const Target>& target, Device device, int usual_count,
                         bool has_products = false) {
  constexpr int kBatch = 20;
  const int first = setting("FUSILE_TEST_SEED", 0);
  const int count = setting("FUSILE_TEST_GRAPHS", usual_count);
  ScheduleLog log;
  for (int done = 0; done < count; done += kBatch) {
    std::deque<Trial> trials;
    log.is_rehearsal = true;
    for (int i = done; i < std::min(done + kBatch, count); ++i)
      trials.emplace_back(first + i, device, has_products).rehearse(target, log);
    log.is_rehearsal = false;
    for (const Trial& trial : trials) trial.check();
  }
  // Some knobs have a choice so seldom that a run of other seeds may miss it.
  if (first == 0 && count >= usual_count) {
    // Reductions that share a launch seldom have rows to stash, so they have a test of their own. So has each
    // knob of a GPU's stencil, since few graphs have windows.
    if (!has_products) {
      EXPECT_THAT(log.untried(),
                  testing::Each(testing::AnyOf("horizontal stash",
                                               testing::MatchesRegex("stencil (length_.*|team|split|band)"))));
    }
    EXPECT_THAT(log.untried(), testing::Each(testing::Not(testing::StartsWith("matmul"))));
  }
}

TEST(RandomPrograms, MatchTheReferenceOnTheCpu) { check_random_graphs(cpu::make_target(), {}, 60); }

TEST(RandomPrograms, MatchTheReferenceOnEmulatedCuda) {
  check_random_graphs(gpu::make_emulator(), {Device::Kind::Cuda}, 60);
}

TEST(RandomProducts, MatchTheReferenceOnTheCpu) { check_random_graphs(cpu::make_target(), {}, 60, true); }

TEST(RandomProducts, MatchTheReferenceOnEmulatedCuda) {
  check_random_graphs(gpu::make_emulator(), {Device::Kind::Cuda}, 20, true);
}

}  // namespace
}  // namespace fusile
