// The library's attention, spelled out so that `recognise_attention` finds it as it finds any other.

#include <cmath>
#include <limits>

#include "frontend/aten/definitions.h"
#include "frontend/aten/ops/normalization.h"
#include "graph/prologues.h"

namespace fusile::aten {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLowestFloat16 = -65504;
/// As in kernel/patterns/masks.h.
constexpr double kMaskedScore = -5000;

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

/// Where an operator has its arguments.
struct Schema {
  int queries;
  int dropout;  ///< which `is_causal` follows
  std::optional<int> mask;
  int scale;
  /// What PyTorch puts in place of a false in a bool mask, if that is a number.
  std::optional<double> stand_in = {};
};

/// The arguments that the forward and the backward share.
struct Operands {
  Operands(const Call& its_call, const Schema& its_schema)
      : call(its_call),
        schema(its_schema),
        queries(call.tensor(schema.queries)),
        keys(call.tensor(schema.queries + 1)),
        values(call.tensor(schema.queries + 2)) {
    decline_unless(math_dtype(call.dtype()) == DType::Float32 && call.real(schema.dropout) == 0);
    for (const Value& each : {queries, keys, values})
      decline_unless(each.rank() == 4 && each.dtype() == call.dtype() && !is_empty(each.sizes()));
    decline_unless(values.sizes() == keys.sizes() && keys.size(0) == queries.size(0));
    keys = repeated_heads(keys, queries.size(1));
    values = repeated_heads(values, queries.size(1));
  }

  bool is_causal() const { return call.flag(schema.dropout + 1); }
  bool has_mask() const { return schema.mask && call.has(*schema.mask); }

  Value scaled(Value x) const {
    if (call.has(schema.scale)) return x * call.real(schema.scale);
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
    const Value mask = call.tensor(schema.mask.value());
    decline_unless((mask.rank() == 2 || mask.rank() == 4) &&
                   (mask.dtype() == call.dtype() || mask.dtype() == DType::Float32));
    for (int dim = 0; dim < mask.rank(); ++dim)
      decline_unless(mask.size(dim) == 1 || mask.size(dim) == result.size(4 - mask.rank() + dim));
    result = result + mask;
    if (!schema.stand_in) return result;
    // The limit says that no score makes up for the stand-in, so that such keys can be skipped.
    return where(mask == call.full(*schema.stand_in, mask.dtype()),
                 minimum(result, call.full(kMaskedScore, DType::Float32)), result);
  }

  /// Weights are rounded for the second product.
  Value result(Value scores) const { return product(softmax_or_zeros(scores, {3}).to(call.dtype()), values); }

  const Call& call;
  Schema schema;
  Value queries;
  Value keys;  ///< with a head for each head of the queries, as the values
  Value values;
};

/// The log-sum-exp of a query that sees no key is zero.
Formula flash_attention_for_cpu(const Call& call) {
  const Operands operands(call, {0, 3, 5, 6});
  const Value scores = operands.scores();
  const Value largest = scores.reduce(ScalarOp::Max, {3});
  const Value shift = where(largest == -kInfinity, 0, largest);
  const Value log_sum_exp = where(largest == -kInfinity, 0, shift + log(sum(exp(scores - shift), {3})));
  return {.result = operands.result(scores), .attends = true, .further_results = {log_sum_exp.squeeze({3})}};
}

/// The GPU's libraries are fast, but for masks, whose keys they never skip, and few queries. A call whose other results
/// are used, as in training, stays with them.
Formula gpu_attention(const Call& call, const Schema& schema) {
  const Operands operands(call, schema);
  // Some put the diagonal at the last key, and others at the first.
  decline_unless(!operands.is_causal() || operands.queries.size(2) == operands.keys.size(2));
  const bool has_few_queries = known_at_most(operands.queries.size(2), kFewQueries);
  return {.result = operands.result(operands.scores()),
          .is_faster = has_few_queries || (operands.has_mask() && is_half(call.dtype())),
          .attends = true};
}

/// It takes seven products to the library's five, so it must skip keys or have better instructions to be faster.
Formula flash_attention_for_cpu_backward(const Call& call) {
  const Operands operands(call, {1, 6, 8, 9});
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
          {"_scaled_dot_product_flash_attention_for_cpu_backward.default", flash_attention_for_cpu_backward},
          {"_scaled_dot_product_flash_attention.default",
           [](const Call& call) {
             return gpu_attention(call, {0, 3, {}, 6});
           }},
          {"_scaled_dot_product_efficient_attention.default",
           [](const Call& call) {
             return gpu_attention(call, {0, 5, 3, 7});
           }},
          {"_scaled_dot_product_cudnn_attention.default", [](const Call& call) {
             return gpu_attention(call, {0, 5, 3, 8, kLowestFloat16});
           }}};
}

}  // namespace fusile::aten
