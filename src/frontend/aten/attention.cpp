// The library's attention, spelled out so that `recognise_attention` finds it as it finds any other.

#include <cmath>
#include <limits>

#include "frontend/aten/definitions.h"
#include "frontend/aten/ops/normalization.h"

namespace fusile::aten {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// With a head for each head of the queries.
Value repeated_heads(Value x, const Expr& heads) {
  const std::optional<Expr> group = exact_div(heads, x.size(1));
  decline_unless(group.has_value());
  const Shape sizes{x.size(0), heads, x.size(2), x.size(3)};
  Shape map = index_of(sizes);
  map[1] = floor_div(map[1], group.value_or(1));
  return x.view(sizes, map);
}

Value transposed(Value x) { return x.permute({0, 1, 3, 2}); }

/// The arguments that the forward and the backward share.
struct Operands {
  /// The queries are at position `first`, and dropout's probability at `options`.
  Operands(const Call& its_call, int first, int its_options)
      : call(its_call),
        options(its_options),
        queries(call.tensor(first)),
        keys(call.tensor(first + 1)),
        values(call.tensor(first + 2)) {
    decline_unless(call.on_cpu() && math_dtype(call.dtype()) == DType::Float32 && call.real(options) == 0);
    for (const Value& each : {queries, keys, values})
      decline_unless(each.rank() == 4 && each.dtype() == call.dtype() && !is_empty(each.sizes()));
    decline_unless(values.sizes() == keys.sizes() && keys.size(0) == queries.size(0));
    keys = repeated_heads(keys, queries.size(1));
    values = repeated_heads(values, queries.size(1));
  }

  bool is_causal() const { return call.flag(options + 1); }
  bool has_mask() const { return call.has(options + 2); }

  Value scaled(Value x) const {
    if (call.has(options + 3)) return x * call.real(options + 3);
    if (queries.size(3).constant()) return x * (1 / std::sqrt(queries.size(3).hint()));
    return x * (1 / sqrt(call.iota(queries.size(3), {}).to(DType::Float64))).to(DType::Float32);
  }

  /// They are float32 throughout.
  Value scores() const {
    Value result = scaled(product(queries.widened(), transposed(keys.widened())));
    if (is_causal()) {
      const Shape sizes{queries.size(2), keys.size(2)};
      const Value is_past = call.narrow_iota(index_of(sizes)[1], sizes) <= call.narrow_iota(index_of(sizes)[0], sizes);
      result = where(is_past, result, -kInfinity);
    }
    if (!has_mask()) return result;
    const Value mask = call.tensor(options + 2);
    decline_unless((mask.rank() == 2 || mask.rank() == 4) &&
                   (mask.dtype() == call.dtype() || mask.dtype() == DType::Float32));
    for (int dim = 0; dim < mask.rank(); ++dim)
      decline_unless(mask.size(dim) == 1 || mask.size(dim) == result.size(4 - mask.rank() + dim));
    return result + mask;
  }

  const Call& call;
  int options;
  Value queries;
  Value keys;  ///< with a head for each head of the queries, as the values
  Value values;
};

/// Weights are rounded for the second product. The log-sum-exp of a query that sees no key is zero.
Formula flash_attention_for_cpu(const Call& call) {
  const Operands operands(call, 0, 3);
  const Value scores = operands.scores();
  const Value weights = softmax_or_zeros(scores, {3}).to(call.dtype());
  const Value largest = scores.reduce(ScalarOp::Max, {3});
  const Value shift = where(largest == -kInfinity, 0, largest);
  const Value log_sum_exp = where(largest == -kInfinity, 0, shift + log(sum(exp(scores - shift), {3})));
  return {.result = product(weights, operands.values), .attends = true, .further_results = {log_sum_exp.squeeze({3})}};
}

/// It takes seven products to the library's five, so it must skip keys or have better instructions to be faster.
Formula flash_attention_for_cpu_backward(const Call& call) {
  const Operands operands(call, 1, 6);
  const Value gradient = call.tensor(0);
  const Value result = call.tensor(4);
  const Value log_sum_exp = call.tensor(5);
  const Shape sizes = operands.queries.sizes();
  for (const Value& each : {gradient, result}) decline_unless(each.dtype() == call.dtype() && each.sizes() == sizes);
  decline_unless(log_sum_exp.dtype() == DType::Float32 && log_sum_exp.sizes() == Shape(sizes.begin(), sizes.end() - 1));

  const Value weights = exp(operands.scores() - log_sum_exp.unsqueeze(3));
  const Value of_weights = product(gradient.widened(), transposed(operands.values.widened()));
  const Value of_scores = weights * (of_weights - sum(gradient * result, {3}));
  const auto times = [&](Value left, Value right) { return product(left.to(call.dtype()).widened(), right.widened()); };
  const auto of_groups = [&](Value x) {
    const Expr heads = call.tensor(2).size(1);
    if (heads == x.size(1)) return x;
    return sum(x.reshape({x.size(0), heads, floor_div(x.size(1), heads), x.size(2), x.size(3)}), {2}).squeeze({2});
  };
  return {.result = operands.scaled(times(of_scores, operands.keys)),
          .is_faster = operands.is_causal() || operands.has_mask() || is_half(call.dtype()),
          .attends = true,
          .further_results = {operands.scaled(of_groups(times(transposed(of_scores), operands.queries))),
                              of_groups(times(transposed(weights), gradient))}};
}

}  // namespace

Formulas attention_formulas() {
  return {{"_scaled_dot_product_flash_attention_for_cpu.default", flash_attention_for_cpu},
          {"_scaled_dot_product_flash_attention_for_cpu_backward.default", flash_attention_for_cpu_backward}};
}

}  // namespace fusile::aten
