// Random graphs through fusion, a back end and the runtime, against the reference evaluator.
//
// FUSILE_TEST_GRAPHS sets how many graphs each test runs, and FUSILE_TEST_SEED the seed of the first.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include "cpu/target.h"
#include "programs/check.h"
#include "programs/fickle_target.h"
#include "reference/random_graph.h"
#include "support/text.h"

namespace fusile {
namespace {

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : otherwise;
}

/// Once as the program was compiled for, and once at other addresses and sizes.
void check_graph(const reference::RandomGraph& sample, const std::shared_ptr<const Target>& target, int seed) {
  const CheckedProgram program(sample.graph, target);
  reference::Dice dice(seed);
  for (const auto side : {FencedBlock::Side::Front, FencedBlock::Side::Back}) {
    const bool is_example = side == FencedBlock::Side::Front;
    const auto symbols = is_example ? reference::hints_of(sample.symbols) : random_values(sample.symbols, dice);
    SCOPED_TRACE(text(is_example ? "aligned" : "misaligned", ", sizes [", join(symbols), "]"));
    FencedHost host(dice.between(1, 3), side);
    ASSERT_NO_FATAL_FAILURE(program.check(host, random_inputs(sample.graph, symbols, dice), symbols));
  }
}

void check_random_graphs(const std::shared_ptr<const Target>& target, Device device, int usual_count) {
  const int first = setting("FUSILE_TEST_SEED", 0);
  const int count = setting("FUSILE_TEST_GRAPHS", usual_count);
  ScheduleLog log;
  for (int seed = first; seed < first + count; ++seed) {
    std::clog << "seed " << seed << '\r';  // a stray access stops the process
    const reference::RandomGraph sample = reference::random_graph(seed, device);
    SCOPED_TRACE(text("seed ", seed, "\n", sample.graph));
    EXPECT_NO_THROW(check_graph(sample, make_fickle(target, seed, log), seed));
  }
  if (count >= usual_count) {
    EXPECT_THAT(log.untried(), testing::IsEmpty());
  }
}

TEST(RandomPrograms, MatchTheReferenceOnTheCpu) { check_random_graphs(cpu::make_target(), {}, 60); }

}  // namespace
}  // namespace fusile
