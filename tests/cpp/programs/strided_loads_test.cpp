// A CPU reads elements that lie a few apart by wider loads, which must stay within the tensor.
#include <gtest/gtest.h>

#include "backend/cpu/target.h"
#include "programs/builder.h"
#include "programs/check.h"
#include "reference/random_graph.h"
#include "support/text.h"
#include "testing/random_schedules.h"

namespace fusile {
namespace {

/// The first and the last element that it reads are the tensor's.
Graph every_nth(DType dtype, int64_t stride, int64_t length, int64_t padding) {
  Builder graph({Device::Kind::Cpu});
  const int64_t padded = (length - 1) * stride + 1;
  const ValueId x = graph.zero_padded(graph.input(dtype, {2, padded - 2 * padding}), 1, padding);
  graph.output(graph.slice(x, 1, 0, length, stride));
  return std::move(graph).finish();
}

TEST(StridedLoads, TouchNothingPastEitherEnd) {
  for (int seed = 0; seed < 120; ++seed) {
    reference::Dice dice(seed);
    const DType dtype = dice.pick({DType::BFloat16, DType::Float16, DType::Float32});
    const int64_t stride = dice.between(2, 4);
    const int64_t length = dice.pick({5, 37, 64, 531});
    const Graph graph = every_nth(dtype, stride, length, dice.one_in(2) ? stride : 0);
    SCOPED_TRACE(text("seed ", seed, '\n', graph));
    const auto target = cpu::make_target();
    const CheckedProgram program(graph, seed % 2 == 0 ? target : with_random_schedules(target, seed));
    for (const auto side : {FencedBlock::Side::Front, FencedBlock::Side::Back}) {
      FencedHost host(1, side);
      program.check(host, reference::random_inputs(graph, {}, dice));
    }
  }
}

}  // namespace
}  // namespace fusile
