// The library's attention, spelled out so that `recognise_attention` finds it as it finds any other.

#include <cmath>
#include <limits>
#include <numbers>

#include "frontend/aten/definitions.h"
#include "frontend/aten/ops/normalization.h"
#include "graph/prologues.h"
#include "kernel/patterns/masks.h"

namespace fusile::aten {
namespace {

constexpr double kLowestFloat16 = -65504;
/// The GPU's libraries scale scores by log2(e), so below this a mask is minus infinity to them.
constexpr double kLowestInBase2 = std::numeric_limits<float>::lowest() / std::numbers::log2e;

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
  int dropout;
  int is_causal;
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

  bool is_causal() const { return call.flag(schema.is_causal); }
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
    result = result +
             (call.on_cpu() || mask.dtype() == DType::Float16 ? mask : where(mask < kLowestInBase2, -kInfinity, mask));
    if (!schema.stand_in) return result;
    // The limit says that no score makes up for the stand-in, so that such keys can be skipped.
    return where(mask == call.full(*schema.stand_in, mask.dtype()),
                 minimum(result, call.full(Mask::kMasked, DType::Float32)), result);
  }

  /// Weights are rounded for the second product.
  Value result(Value scores) const { return product(softmax_or_zeros(scores, {3}).to(call.dtype()), values); }

  const Call& call;
  Schema schema;
  Value queries;
  Value keys;  ///< with a head for each head of the queries, as the values
  Value values;
};

/// That of a query that sees no key is zero.
Value statistic_of(Value scores) {
  const Value largest = scores.reduce(ScalarOp::Max, {3});
  const Value shift = where(largest == -kInfinity, 0, largest);
  return where(largest == -kInfinity, 0, shift + log(sum(exp(scores - shift), {3}))).squeeze({3});
}

Formula cpu_forward(const Call& call) {
  const Operands operands(call, {0, 3, 4, 5, 6});
  const Value scores = operands.scores();
  return {.result = operands.result(scores), .attends = true, .further_results = {{1, statistic_of(scores)}}};
}

/// The GPU's libraries never skip keys that a mask hides. With none to skip, they are about as fast for narrow heads.
bool skips_more_than_gpu_library(const Operands& operands) {
  constexpr int64_t kMaxHeadSize = 128;
  return operands.has_mask() && is_half(operands.call.dtype()) && operands.queries.size(3).hint() <= kMaxHeadSize;
}

bool beats_gpu_library(const Operands& operands) {
  return known_at_most(operands.queries.size(2), kFewQueries) || skips_more_than_gpu_library(operands);
}

/// It takes no mask, so training stays with it.
Formula flash_forward(const Call& call) {
  const Operands operands(call, {0, 3, 4, {}, 6});
  // Its diagonal ends at the last key.
  decline_unless(!operands.is_causal() || operands.queries.size(2) == operands.keys.size(2));
  return {.result = operands.result(operands.scores()), .is_faster = beats_gpu_library(operands), .attends = true};
}

/// The generator's seed and offset are the results at `seed` and after it. Without dropout, nothing reads them.
Formula gpu_forward(const Call& call, const Schema& schema, int seed) {
  const Operands operands(call, schema);
  const Value scores = operands.scores();
  Formula formula{.result = operands.result(scores), .is_faster = beats_gpu_library(operands), .attends = true};
  const std::vector<TensorMeta>& results = call.results();
  const bool is_for_backward = call.flag(4);
  if (!is_for_backward || results.size() != 4 || results[2].device != results[0].device) return formula;
  const Value statistic = statistic_of(scores);
  const Expr padding = results[1].sizes.at(2) - statistic.size(2);
  const Value zero = call.full(int64_t{0}, results[2].dtype, results[2].sizes);
  formula.further_results = {
      {1, padded(statistic, 2, 0, padding, call.full(kInfinity, DType::Float32)).reshape(results[1].sizes)},
      {seed, zero},
      {seed + 1, zero}};
  return formula;
}

/// It takes seven products to the library's five, so it must skip keys or have better instructions to be faster. The
/// forward's result is at `saved`, and its log-sum-exp after that.
Formula backward(const Call& call, const Schema& schema, int saved) {
  const Operands operands(call, schema);
  const Value gradient = call.tensor(0);
  const Value result = call.tensor(saved);
  const Shape sizes = operands.queries.sizes();
  for (const Value& each : {gradient, result}) decline_unless(each.dtype() == call.dtype() && each.sizes() == sizes);
  Value shift = call.tensor(saved + 1);
  decline_unless(shift.dtype() == DType::Float32 && shift.rank() >= 3);
  if (shift.rank() == 3) shift = shift.unsqueeze(3);
  decline_unless(shift.sizes() == Shape{sizes[0], sizes[1], shift.size(2), 1} &&
                 known_at_most(sizes[2], shift.size(2)));
  shift = shift.slice(2, 0, sizes[2]);
  // Tuning may leave the forward to a library that has no such zero.
  if (!call.on_cpu()) shift = where(shift == -kInfinity, 0, shift);

  const Value weights = exp(operands.scores() - shift);
  const Value of_weights = product(gradient.widened(), transposed(operands.values.widened()));
  const Value mean = sum(gradient * result, {3});
  // The keys' kernel reads it along the queries.
  mean.graph().prefer_strides(mean.id(), contiguous_strides(mean.sizes()));
  const Value of_scores = weights * (of_weights - mean);
  const auto times = [&](Value left, Value right) { return product(left.to(call.dtype()).widened(), right.widened()); };
  const auto of_groups = [&](Value x) {
    const Expr heads = call.tensor(2).size(1);
    if (heads == x.size(1)) return x;
    return sum(x.reshape({x.size(0), heads, floor_div(x.size(1), heads), x.size(2), x.size(3)}), {2}).squeeze({2});
  };
  // Among so many keys, a mask hides whole blocks.
  constexpr int64_t kManyKeys = 1024;
  // Only the slowest of the GPU's libraries gives a mask its gradient.
  const bool has_learnt_mask = call.results().size() > 3;
  const bool is_faster = call.on_cpu() ? operands.is_causal() || operands.has_mask() || is_half(call.dtype())
                                       : skips_more_than_gpu_library(operands) &&
                                             (has_learnt_mask || operands.keys.size(2).hint() >= kManyKeys);
  Formula formula{.result = operands.scaled(times(of_scores, operands.keys)),
                  .is_faster = is_faster,
                  .attends = true,
                  .further_results = {{1, operands.scaled(of_groups(times(transposed(of_scores), operands.queries)))},
                                      {2, of_groups(times(transposed(weights), gradient))}}};
  if (has_learnt_mask) {
    decline_unless(call.results()[3].sizes == of_scores.sizes());
    formula.further_results.emplace(3, of_scores.to(call.results()[3].dtype));
  }
  return formula;
}

Formula cpu_backward(const Call& call) { return backward(call, {1, 6, 7, 8, 9}, 4); }
Formula efficient_forward(const Call& call) { return gpu_forward(call, {0, 5, 6, 3, 7}, 2); }
Formula efficient_backward(const Call& call) { return backward(call, {1, 9, 11, 4, 12}, 5); }
Formula cudnn_forward(const Call& call) { return gpu_forward(call, {0, 5, 6, 3, 8, kLowestFloat16}, 6); }
Formula cudnn_backward(const Call& call) { return backward(call, {1, 13, 14, 8, 15, kLowestFloat16}, 4); }

}  // namespace

Formulas attention_formulas() {
  return {{"_scaled_dot_product_flash_attention_for_cpu.default", cpu_forward},
          {"_scaled_dot_product_flash_attention_for_cpu_backward.default", cpu_backward},
          {"_scaled_dot_product_flash_attention.default", flash_forward},
          {"_scaled_dot_product_efficient_attention.default", efficient_forward},
          {"_scaled_dot_product_efficient_attention_backward.default", efficient_backward},
          {"_scaled_dot_product_cudnn_attention.default", cudnn_forward},
          {"_scaled_dot_product_cudnn_attention_backward.default", cudnn_backward}};
}

}  // namespace fusile::aten
