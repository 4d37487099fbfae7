#include <algorithm>
#include <limits>

#include "reference/random_graph.h"

namespace fusile::reference {
namespace {

Scalar modest(DType dtype, Dice& dice) {
  if (dtype == DType::Bool) return int64_t{dice.below(2)};
  if (is_integer(dtype)) return int64_t{dice.between(-20, 40)};
  return dice.one_in(8) ? dice.between(-6, 6) / 2.0 : static_cast<double>(dice.bits()) * 0x1p-64 * 5 - 2;
}

Scalar extreme(DType dtype, Dice& dice) {
  if (dice.one_in(2)) return from_bits(dice.bits(), dtype);
  if (is_float(dtype) && dice.one_in(2)) return dice.pick({-0.0, 0.0, std::numeric_limits<double>::quiet_NaN()});
  return identity_of(dice.pick({ScalarOp::Min, ScalarOp::Max}), dtype);
}

}  // namespace

Numbers hints_of(const std::vector<Expr>& symbols) {
  Numbers hints;
  for (const Expr& symbol : symbols) hints.push_back(symbol.hint());
  return hints;
}

Numbers random_values(const std::vector<Expr>& symbols, Dice& dice) {
  Numbers values;
  for (const Expr& symbol : symbols) {
    const int64_t value = dice.one_in(4) ? dice.below(3) : dice.below(symbol.hint() * 3 / 2 + 2);
    values.push_back(std::clamp(value, symbol.range().min, symbol.range().max));
  }
  return values;
}

void fill_randomly(const Tensor& tensor, Dice& dice) {
  const bool has_extremes = dice.one_in(5);
  for_each_index(tensor.sizes, [&](const Numbers& index) {
    tensor.set(index, has_extremes && dice.one_in(20) ? extreme(tensor.dtype, dice) : modest(tensor.dtype, dice));
  });
}

std::vector<Tensor> random_inputs(const Graph& graph, std::span<const int64_t> symbols, Dice& dice, bool misaligned) {
  std::vector<Tensor> inputs;
  for (const Node& node : graph.nodes) {
    const auto* input = node.as<op::Input>();
    if (!input) continue;
    inputs.resize(std::max<size_t>(inputs.size(), input->position + 1));
    inputs[input->position] = Tensor::allocate(node.dtype, evaluate(node.sizes, symbols),
                                               evaluate(input->strides, symbols), misaligned ? dice.below(4) : 0);
    fill_randomly(inputs[input->position], dice);
  }
  return inputs;
}

}  // namespace fusile::reference
