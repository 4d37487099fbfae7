#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "graph/builder.h"
#include "reference/arithmetic.h"
#include "reference/evaluator.h"
#include "reference/random_graph.h"
#include "support/error.h"

namespace fusile::reference {
namespace {

using enum ScalarOp;
using testing::ElementsAre;

Tensor vector_of(DType dtype, const std::vector<double>& numbers) {
  Tensor tensor = Tensor::allocate(dtype, {std::ssize(numbers)}, {1});
  for_each_index(tensor.sizes, [&](const Numbers& index) { tensor.set(index, numbers[index[0]]); });
  return tensor;
}

class Reference : public testing::Test {
 public:
  ValueId input(DType dtype, const std::vector<double>& numbers) {
    inputs.push_back(vector_of(dtype, numbers));
    return builder.input(static_cast<int>(inputs.size()) - 1, dtype, {}, {std::ssize(numbers)}, {1});
  }
  Values values(ValueId value) const { return evaluate(GraphBuilder(builder).finish(), {&value, 1}, inputs)[0]; }
  Numbers integers(ValueId value) const {
    Numbers result;
    for (const Element& element : values(value).elements) result.push_back(std::get<int64_t>(element.value));
    return result;
  }
  bool admits(ValueId value, const std::vector<double>& numbers) const {
    return mismatch(values(value), vector_of(builder[value].dtype, numbers)).empty();
  }

  GraphBuilder builder;
  std::vector<Tensor> inputs;
};

TEST_F(Reference, MovesAndReducesElements) {
  const ValueId matrix = builder.reshape(input(DType::Int8, {1, 2, 3, 4, 5, 127}), {2, 3});
  EXPECT_THAT(integers(builder.permute(matrix, {1, 0})), ElementsAre(1, 4, 2, 5, 3, 127));
  EXPECT_THAT(integers(builder.reduce(Add, matrix, {0})), ElementsAre(5, 7, -126));
  EXPECT_THAT(integers(builder.cat({builder.slice(matrix, 1, 1, 1), matrix}, 1)),
              ElementsAre(2, 1, 2, 3, 5, 4, 5, 127));
  EXPECT_THAT(integers(builder.reinterpret(matrix, DType::Int16, {2}, {{1, 2}, {{1}, 1}})), ElementsAre(0x502, 0x7f03));
}

TEST_F(Reference, Faults) {
  const ValueId x = input(DType::Int64, {-1, 0, 2});
  EXPECT_THAT(integers(builder.gather(x, {x}, {{0}, {0}, true})), ElementsAre(2, -1, 2));
  EXPECT_THROW(values(builder.gather(x, {x}, {{0}, {0}, false})), IndexError);
  EXPECT_THROW(values(builder.apply(Div, {x, x})), Error);
}

TEST_F(Reference, ExactOperationsAdmitOneValue) {
  const ValueId negated = builder.apply(Neg, {input(DType::Float32, {0, 1})});
  EXPECT_TRUE(admits(negated, {-0.0, -1}));
  EXPECT_FALSE(admits(negated, {0.0, -1}));
  EXPECT_FALSE(admits(negated, {-0.0, std::nextafter(-1.0F, 0.0F)}));
}

TEST_F(Reference, InexactOperationsAdmitAFewUnits) {
  const ValueId one = builder.apply(Exp, {input(DType::Float32, {0})});
  EXPECT_TRUE(admits(one, {1 + 0x1p-22}));
  EXPECT_FALSE(admits(one, {1 + 0x1p-19}));
  EXPECT_FALSE(admits(one, {std::nan("")}));
  EXPECT_TRUE(admits(builder.apply(Floor, {one}), {0}));
  EXPECT_FALSE(admits(builder.apply(Floor, {one}), {3}));
}

TEST(Arithmetic, ThreefryGivesThePublishedAnswerForZeros) {
  EXPECT_EQ(compute(ScalarOp::Threefry, {}, DType::Int32, DType::Int32), Scalar(int64_t{0x6b200159}));
}

TEST(RandomGraphs, CoverThePrimitivesAndLeaveLittleUnspecified) {
  std::set<size_t> primitives;
  size_t elements = 0;
  size_t open = 0;
  for (int seed = 0; seed < 100; ++seed) {
    const auto [graph, symbols] = random_graph(seed, {}, {}, seed % 4 == 0);
    for (const Node& node : graph.nodes) primitives.insert(node.op.index());
    Dice dice(seed);
    const Numbers sizes = random_values(symbols, dice);
    for (const Values& output : run(graph, random_inputs(graph, sizes, dice), sizes).outputs) {
      elements += output.elements.size();
      open += std::ranges::count_if(output.elements, &Element::is_unspecified);
    }
  }
  // A host makes Call and Result, and passes make Attention and Hoisted.
  EXPECT_EQ(primitives.size(), std::variant_size_v<Op> - 4);
  EXPECT_LT(open, elements / 10);
}

}  // namespace
}  // namespace fusile::reference
