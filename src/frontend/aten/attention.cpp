// The library's attention, spelled out so that `recognise_attention` finds it as it finds any other.

#include <cmath>
#include <limits>

#include "frontend/aten/definitions.h"
#include "frontend/aten/ops/normalization.h"

namespace fusile::aten {
namespace {

/// With a head for each head of the queries.
Value repeated_heads(Value x, const Expr& heads) {
  const std::optional<Expr> group = exact_div(heads, x.size(1));
  decline_unless(group.has_value());
  const Shape sizes{x.size(0), heads, x.size(2), x.size(3)};
  Shape map = index_of(sizes);
  map[1] = floor_div(map[1], group.value_or(1));
  return x.view(sizes, map);
}

/// Its scores are float32 throughout, and its weights are rounded for the second product.
Formula flash_attention_for_cpu(const Call& call) {
  const Value queries = call.tensor(0);
  const Value keys = call.tensor(1);
  const Value values = call.tensor(2);
  decline_unless(call.on_cpu() && math_dtype(call.dtype()) == DType::Float32 && call.real(3) == 0);
  for (const Value& each : {queries, keys, values})
    decline_unless(each.rank() == 4 && each.dtype() == call.dtype() && !is_empty(each.sizes()));
  decline_unless(values.sizes() == keys.sizes() && keys.size(0) == queries.size(0));

  const Expr heads = queries.size(1);
  Value scores = product(queries.widened(), repeated_heads(keys, heads).widened().permute({0, 1, 3, 2}));
  if (call.has(6) || queries.size(3).constant()) {
    scores = scores * (call.has(6) ? call.real(6) : 1 / std::sqrt(queries.size(3).hint()));
  } else {
    scores = scores * (1 / sqrt(call.iota(queries.size(3), {}).to(DType::Float64))).to(DType::Float32);
  }
  if (call.flag(4)) {
    const Shape sizes{queries.size(2), keys.size(2)};
    const Value is_past = call.narrow_iota(index_of(sizes)[1], sizes) <= call.narrow_iota(index_of(sizes)[0], sizes);
    scores = where(is_past, scores, -std::numeric_limits<double>::infinity());
  }
  if (call.has(5)) {
    const Value mask = call.tensor(5);
    decline_unless((mask.rank() == 2 || mask.rank() == 4) &&
                   (mask.dtype() == call.dtype() || mask.dtype() == DType::Float32));
    for (int dim = 0; dim < mask.rank(); ++dim)
      decline_unless(mask.size(dim) == 1 || mask.size(dim) == scores.size(4 - mask.rank() + dim));
    scores = scores + mask;
  }
  const Value weights = softmax_or_zeros(scores, {3}).to(call.dtype());
  return {.result = product(weights, repeated_heads(values, heads)), .attends = true};
}

}  // namespace

Formulas attention_formulas() {
  return {{"_scaled_dot_product_flash_attention_for_cpu.default", flash_attention_for_cpu}};
}

}  // namespace fusile::aten
