// Products of quantised matrices.

#include "frontend/aten/definitions.h"

namespace fusile::aten {
namespace {

bool is_contiguous(const TensorMeta& meta) {
  return same_strides(meta.sizes, meta.layout.strides, contiguous_strides(meta.sizes));
}

/// As a GPU's library wants them: both consecutive along the depth, in rows of whole vectors.
void decline_unless_aligned(const Call& call) {
  const TensorMeta& weight = call.traced(1).meta;
  decline_unless(weight.sizes.size() == 2 && is_contiguous(call.traced(0).meta));
  decline_unless(same_strides(weight.sizes, weight.layout.strides, {1, weight.sizes[0]}));
  for (const Expr& size : weight.sizes) decline_unless(exact_div(size, 16).has_value());
}

/// The sums are scaled before they are rounded.
Formula int8_weights(const Call& call) {
  const Value x = call.tensor(0);
  const Value weight = call.tensor(1);
  const Value scales = call.tensor(2);
  decline_unless(is_float(x.dtype()) && weight.dtype() == DType::Int8 && weight.rank() == 2);
  decline_unless(scales.dtype() == x.dtype() && scales.sizes() == Shape{weight.size(0)});
  // Eager's kernels refuse other layouts, or read past a depth that fills no vector.
  for (const int position : {0, 1, 2}) decline_unless(is_contiguous(call.traced(position).meta));
  decline_unless(exact_div(weight.size(1), 16).has_value());
  // By way of the activations' dtype, which is exact, both factors suit a tensor core.
  return {product(x.widened(), weight.to(x.dtype()).widened().permute({1, 0})) * scales};
}

/// The 4-bit fields of `words`, from the lowest up, along the dimension `dim` of size 1.
Value nibbles(Value words, int dim) {
  std::vector<Value> fields;
  for (int shift = 0; shift < 8 * byte_size(words.dtype()); shift += 4)
    fields.push_back(apply(ScalarOp::Shr, {words, shift}) & 15);
  return cat(fields, dim);
}

/// From codes [features, depth] to a float32 weight [depth, features]. A group has a scale and then a zero point.
Value from_int4(const Call& call, Value codes) {
  const Value x = call.tensor(0);
  const int64_t group = call.constant(2);
  const Value numbers = call.tensor(3);
  decline_unless(group == 32 || group == 64 || group == 128 || group == 256);
  const std::optional<Expr> groups = exact_div(codes.size(1), group);
  decline_unless(groups && numbers.dtype() == x.dtype() && numbers.sizes() == Shape{*groups, codes.size(0), 2});
  for (const int position : {0, 1, 3}) decline_unless(is_contiguous(call.traced(position).meta));
  const Shape sizes{codes.size(0), *groups, group};
  const Shape at = index_of(sizes);
  const Value weight = fma(codes.reshape(sizes).to(DType::Float32) - 8, numbers.view(sizes, {at[1], at[0], 0}),
                           numbers.view(sizes, {at[1], at[0], 1}));
  return weight.reshape(codes.sizes()).permute({1, 0});
}

/// Laid out for `mma.sync`: word [a, b, t, j] is of feature 8a + t/4. With J words for each t, its nibble i is at depth
/// 32Jb + 32j + 8(i%4) + 2(t%4) + i/4.
Formula int4_weights_in_tiles(const Call& call) {
  const Value x = call.tensor(0);
  const Value words = call.tensor(1);
  decline_unless(!call.on_cpu() && x.dtype() == DType::BFloat16 && words.dtype() == DType::Int32 && words.rank() == 4);
  const Shape tiles = words.sizes();
  decline_unless(tiles[2] == 32 && (tiles[3] == 1 || tiles[3] == 2 || tiles[3] == 4));
  const Value codes = nibbles(words.unsqueeze(4), 4)
                          .reshape({tiles[0], tiles[1], 8, 4, tiles[3], 2, 4})
                          .permute({0, 2, 1, 4, 6, 3, 5})
                          .reshape({8 * tiles[0], 32 * tiles[1] * tiles[3]});
  // Eager's kernel is as fast for the fewest rows, and slows down with each further one.
  return {product(x, from_int4(call, codes).to(x.dtype())), x.size(0).hint() > 4};
}

/// A block of features has a run of bytes for each step of the depth. Its first half is in their low nibbles.
Formula int4_weights_in_blocks(const Call& call) {
  const Value x = call.tensor(0);
  const Value bytes = call.tensor(1);
  const int64_t block = call.settings().int4_block;
  decline_unless(call.on_cpu() && block > 0 && bytes.dtype() == DType::UInt8 && bytes.rank() == 2);
  // A last, shorter block has another layout.
  const std::optional<Expr> blocks = exact_div(bytes.size(0), block);
  decline_unless(blocks && math_dtype(x.dtype()) == DType::Float32);
  const Expr depth = 2 * bytes.size(1);
  const Value codes =
      nibbles(bytes.reshape({*blocks, depth, 1, block / 2}), 2).permute({0, 2, 3, 1}).reshape({bytes.size(0), depth});
  // Eager has vector code for bfloat16 alone.
  return {product(x.widened(), from_int4(call, codes)), x.dtype() != DType::BFloat16};
}

/// With several rows, the library's instructions for bytes win.
Formula int8_product(const Call& call) {
  const Value x = call.tensor(0);
  const bool is_unsigned = x.dtype() == DType::UInt8 && call.on_cpu();
  decline_unless(x.rank() == 2 && (x.dtype() == DType::Int8 || is_unsigned) && call.tensor(1).dtype() == DType::Int8);
  if (!call.on_cpu()) decline_unless_aligned(call);
  decline_unless(call.on_cpu() || known_less(16, x.size(0)));
  return {product(x.to(DType::Int32), call.tensor(1).to(DType::Int32)), x.size(0) == 1};
}

/// Each factor has one scale, or on a GPU one for each row and each feature.
Formula float8_product(const Call& call) {
  const Value x = call.tensor(0);
  const Value weight = call.tensor(1);
  decline_unless(is_float8(x.dtype()) && is_float8(weight.dtype()) && !call.has(5));
  decline_unless(is_half(call.dtype()) || call.dtype() == DType::Float32);
  if (!call.on_cpu()) {
    decline_unless_aligned(call);
    decline_unless(weight.dtype() == DType::Float8E4M3 && (!call.has(4) || is_half(call.dtype())));
  }
  // By way of float16, which is exact, both factors suit a tensor core.
  const auto widened = [&](Value factor) {
    return factor.to(call.on_cpu() ? DType::Float32 : DType::Float16).widened();
  };
  decline_unless(x.rank() == 2);
  const Value sums = product(widened(x), widened(weight));

  const Value left = call.tensor(2);
  const Value right = call.tensor(3);
  const bool by_tensor = element_count(left.sizes()) == 1 && element_count(right.sizes()) == 1;
  const bool by_row = !call.on_cpu() && call.dtype() == DType::BFloat16 && left.sizes() == Shape{sums.size(0), 1} &&
                      right.sizes() == Shape{1, sums.size(1)};
  decline_unless((by_tensor || by_row) && left.dtype() == DType::Float32 && right.dtype() == DType::Float32);
  const Value scaled = by_tensor ? sums * left.reshape({}) * right.reshape({}) : sums * left * right;
  decline_unless(!call.has(4) ||
                 (call.tensor(4).sizes() == Shape{sums.size(1)} && call.tensor(4).dtype() == call.dtype()));
  // A GPU's library reads float8 at the memory's rate already.
  return {call.has(4) ? scaled + call.tensor(4) : scaled, call.on_cpu()};
}

}  // namespace

Formulas quantised_formulas() {
  return {{"_weight_int8pack_mm.default", int8_weights},
          {"_weight_int4pack_mm.default", int4_weights_in_tiles},
          {"_weight_int4pack_mm_for_cpu.default", int4_weights_in_blocks},
          {"_int_mm.default", int8_product},
          {"_scaled_mm.default", float8_product}};
}

}  // namespace fusile::aten
