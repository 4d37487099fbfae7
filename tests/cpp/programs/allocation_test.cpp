#include <gtest/gtest.h>

#include <algorithm>

#include "backend/cpu/target.h"
#include "graph/builder.h"
#include "programs/check.h"
#include "reference/random_graph.h"

namespace fusile {
namespace {

/// Softmax(x * y). It names a GPU, for which a program takes all its memory from the host, but runs on the CPU target.
class Allocations : public testing::Test {
 public:
  void output(ValueId value) {
    std::vector<GraphSignature::Output>& outputs = builder.signature().outputs;
    outputs.push_back({value, static_cast<int>(outputs.size()), {contiguous_strides(builder[value].sizes), 0}});
  }

  /// The bytes of each block that one run allocates, in ascending order.
  std::vector<size_t> allocated() {
    const Graph graph = std::move(builder).finish();
    reference::Dice dice(0);
    const std::vector<reference::Tensor> inputs = reference::random_inputs(graph, {}, dice);
    FencedHost host;
    CheckedProgram(graph, cpu::make_target()).check(host, inputs);
    std::vector<size_t> bytes;
    for (size_t i = inputs.size(); i < host.blocks().size(); ++i) bytes.push_back(host.blocks()[i].bytes().size());
    std::sort(bytes.begin(), bytes.end());
    return bytes;
  }

  ValueId input(int position) { return builder.input(position, DType::Float32, {Device::Kind::Cuda}, sizes, {64, 1}); }
  ValueId with_rows(ScalarOp op, ValueId matrix, ValueId rows) {
    return builder.apply(op, {matrix, builder.broadcast(rows, sizes)});
  }

  static constexpr size_t kColumnBytes = 64 * sizeof(float);
  static constexpr size_t kMatrixBytes = 64 * kColumnBytes;
  const Shape sizes{64, 64};
  GraphBuilder builder;
  const ValueId product = builder.apply(ScalarOp::Mul, {input(0), input(1)});
  const ValueId largest = builder.reduce(ScalarOp::Max, product, {1});
  const ValueId weights = builder.apply(ScalarOp::Exp, {with_rows(ScalarOp::Sub, product, largest)});
  const ValueId total = builder.reduce(ScalarOp::Add, weights, {1});
  const ValueId softmax = with_rows(ScalarOp::Div, weights, total);
};

TEST_F(Allocations, NoValueThatOnlyItsGroupUses) {
  output(softmax);
  EXPECT_EQ(allocated(), std::vector{kMatrixBytes});
}

TEST_F(Allocations, AValueThatTheCallerUses) {
  output(softmax);
  output(total);
  EXPECT_EQ(allocated(), (std::vector{kColumnBytes, kMatrixBytes}));
}

TEST_F(Allocations, AValueThatAnotherGroupUses) {
  output(softmax);
  output(builder.reduce(ScalarOp::Min, total, {0}));
  EXPECT_EQ(allocated(), (std::vector{sizeof(float), kColumnBytes, kMatrixBytes}));
}

TEST_F(Allocations, TwoTemporariesServeAChainOfKernels) {
  ValueId value = softmax;
  for (int link = 0; link < 6; ++link) {
    const ValueId turned = builder.permute(value, {1, 0});
    value = with_rows(ScalarOp::Sub, builder.apply(ScalarOp::Add, {turned, value}),
                      builder.reduce(ScalarOp::Max, turned, {1}));
  }
  output(value);
  EXPECT_LE(std::ranges::count(allocated(), kMatrixBytes), 3);
}

TEST_F(Allocations, NothingForAnUpdateInPlace) {
  builder.signature().mutations.push_back({builder[product].operands[0], softmax});
  EXPECT_EQ(allocated(), std::vector<size_t>{});
}

}  // namespace
}  // namespace fusile
