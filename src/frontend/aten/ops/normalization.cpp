// Softmax and the norms. Whatever depends only on a row or a channel is computed at that size, so that an element
// costs a multiplication or an FMA, never a division.

#include "frontend/aten/ops/normalization.h"

#include <limits>

#include "frontend/aten/rules.h"
#include "passes/passes.h"

namespace fusile::aten {
namespace {

Value below_maximum(Value x, const Dims& dims) { return x - x.reduce(ScalarOp::Max, dims); }

Value softmax(const Call& call) {
  const Dims dims = softmax_dims(call, 1);
  const Value x = call.operand(0);
  const Value weights = exp(below_maximum(x, dims), allows_approximation(x));
  return weights * (1 / sum(weights, dims));
}

Value log_softmax(const Call& call) {
  const Dims dims = softmax_dims(call, 1);
  const Value shifted = below_maximum(call.operand(0), dims);
  return shifted - log_of_summed_exps(shifted, dims);
}

/// What the backward needs to compute `log_softmax` again. They are that operator's own nodes, and so cost nothing.
Values log_softmax_statistics(const Call& call) {
  const Dims dims = softmax_dims(call, 1);
  const Value x = call.tensor(0);
  return {x.reduce(ScalarOp::Max, dims), log_of_summed_exps(below_maximum(x, dims), dims)};
}

Value safe_softmax(const Call& call) { return softmax_or_zeros(call.operand(0), softmax_dims(call, 1)); }

struct Moments {
  Value mean;
  Value variance;
};

Moments moments_of(Value x, const Dims& dims) {
  const auto [centre, squares] = spread_of(x, dims);
  return {centre, squares / count(x, dims)};
}

Moments squeezed(const Moments& moments, const Dims& dims) {
  return {moments.mean.squeeze(dims), moments.variance.squeeze(dims)};
}

Values layer_norm(const Call& call) {
  const Value x = call.tensor(0);
  const auto [centre, variance] = moments_of(x, normalized_dims(call, x, 1));
  const Value scale = rsqrt(variance + call.real(4));
  const Value normal = (x - centre) * scale;
  const Value weight = parameter(call, 2, 1);
  return {call.has(3) ? fma(normal, weight, parameter(call, 3, 0)) : normal * weight, centre, scale};
}

/// Gives the weight, and the norms of its direction.
Values weight_norm(const Call& call) {
  const Value direction = call.tensor(0);
  const Value norms = sqrt(sum(square(direction), dims_of_weight_norm(call, 2, direction, call.tensor(1))));
  return {direction * (call.tensor(1) / norms), norms};
}

Values rms_norm(const Call& call) {
  const Value x = call.tensor(0);
  const double usual_epsilon =
      x.dtype() == DType::Float64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  const Value scale = rsqrt(mean(square(x), normalized_dims(call, x, 1)) + parameter(call, 3, usual_epsilon));
  return {x * scale * parameter(call, 2, 1), scale};
}

/// Normalizes argument 0, and applies the weight and bias in arguments 1 and 2, in one FMA per element. The channels
/// are dimension 1 of the input, and the last dimension of `centre` and `scale`.
Value normalize_channels(const Call& call, Value centre, Value scale) {
  const Value x = call.tensor(0);
  const Value slope = scale * parameter(call, 1, 1);
  return fma(x, along_channels(slope, x), along_channels(fma(-centre, slope, parameter(call, 2, 0)), x));
}

/// With the channels innermost, a group is a few elements here and there, and no row to hold. So each channel is summed
/// over its pixels first, in one pass, around a rough mean of a few pixels that keeps the squares from losing digits.
Moments moments_by_channel(Value grouped) {
  constexpr int64_t kSamples = 16;
  const Shape sizes = grouped.sizes();
  const Expr pixels = element_count({sizes.begin() + 3, sizes.end()});
  const Value x = grouped.reshape({sizes[0], sizes[1], sizes[2], pixels});
  const Shape sampled{sizes[0], sizes[1], sizes[2], kSamples};
  Shape map = index_of(sampled);
  map[3] = floor_div((2 * map[3] + 1) * pixels, 2 * kSamples);
  const Value rough = mean(x.view(sampled, map), {3});
  const Value excess = mean(x - rough, {3});
  const Value variances = maximum(mean(square(x - rough), {3}) - square(excess), 0);
  const Moments between = moments_of(rough + excess, {2, 3});
  return squeezed({between.mean, between.variance + mean(variances, {2, 3})}, {2, 3});
}

Values group_norm(const Call& call) {
  constexpr int64_t kManyPixels = 64;
  const Value x = call.tensor(0);
  const Expr groups = call.integer(6);
  x.require_at_most(0, min(call.integer(3), call.integer(5)), "a size is negative");
  for (const int position : {1, 2}) {
    if (call.has(position)) call.tensor(position).require_sizes({x.size(1)});
  }
  const Expr group_size = floor_div(x.size(1), groups);
  const Dims dims = dim_range(2, x.rank() + 1);
  const Expr pixels = call.integer(5);
  // On a GPU, eager makes its input contiguous first, and so the traced strides say nothing.
  const bool is_channels_last =
      call.on_cpu() ? call.traced(0).meta.layout.strides[1] == 1 : is_likely_channels_last(x.graph().graph(), x.id());
  const bool by_channel = is_channels_last && pixels.range().min > 0 && pixels.hint() >= kManyPixels;
  const Moments moments =
      by_channel ? moments_by_channel(in_groups(x, groups)) : squeezed(moments_of(in_groups(x, groups), dims), dims);
  const Value centre = moments.mean;
  const Value scale = rsqrt(moments.variance + call.real(7));
  const Shape channels{x.size(0), x.size(1)};
  const Shape index = index_of(channels);
  const Shape group_of{index[0], floor_div(index[1], group_size)};
  return {normalize_channels(call, centre.view(channels, group_of), scale.view(channels, group_of)), centre, scale};
}

// Every form of batch norm starts with the input, weight and bias. The running mean and variance follow, if it has any.

Moments batch_moments(const Call& call) {
  const Dims dims = batch_dims(call.tensor(0));
  return squeezed(moments_of(call.tensor(0), dims), dims);
}

Moments running_moments(const Call& call) {
  decline_unless(call.has(3) && call.has(4));
  return {parameter(call, 3, 0), parameter(call, 4, 1)};
}

/// Gives the output, and the mean and inverse deviation that the backward pass reads.
Values batch_norm(const Call& call, const Moments& moments, double epsilon) {
  const Value scale = rsqrt(moments.variance + epsilon);
  return {normalize_channels(call, moments.mean, scale), moments.mean, scale};
}

/// The same, followed by the new running mean and variance.
Values training_batch_norm(const Call& call, double momentum, double epsilon) {
  const Moments batch = batch_moments(call);
  const Moments running = running_moments(call);
  const Value samples = count(call.tensor(0), batch_dims(call.tensor(0)));
  const auto blend = [&](Value old, Value fresh) { return fma(fresh, momentum, old * (1 - momentum)); };
  Values results = batch_norm(call, batch, epsilon);
  results.push_back(blend(running.mean, batch.mean));
  results.push_back(blend(running.variance, batch.variance * (samples / (samples - 1))));
  return results;
}

Values functional_batch_norm(const Call& call) {
  if (call.flag(5)) return training_batch_norm(call, call.real(6), call.real(7));
  Values results = batch_norm(call, running_moments(call), call.real(7));
  results.insert(results.end(), {call.tensor(3), call.tensor(4)});
  return results;
}

/// cuDNN's scratch memory for its own backward kernel, which nothing else can fill.
void decline_if_reserving(const Call& call) {
  decline_unless(call.results().size() < 4 || is_empty(call.results()[3].sizes));
}

Values batch_norm_with_update(const Call& call) {
  decline_if_reserving(call);
  Values results = training_batch_norm(call, call.real(5), call.real(6));
  results.insert(results.begin() + 3, call.full(0.0, DType::UInt8));
  return results;
}

Values inference_batch_norm(const Call& call) {
  decline_if_reserving(call);
  return batch_norm(call, running_moments(call), call.real(6));
}

Values batch_norm_in_either_mode(const Call& call) {
  decline_if_reserving(call);
  if (!call.flag(5)) return batch_norm(call, running_moments(call), call.real(7));
  decline_unless(!call.has(3) && !call.has(4));  // these forms update them in place, though their schemas deny it
  return batch_norm(call, batch_moments(call), call.real(7));
}

Values batch_norm_without_statistics(const Call& call) {
  decline_unless(call.flag(3));
  return batch_norm(call, batch_moments(call), call.real(5));
}

}  // namespace

Dims softmax_dims(const Call& call, int position) {
  const int dim = call.dim(position, call.rank());
  return call.rank() == 0 ? Dims{} : Dims{dim};
}

Value softmax_or_zeros(Value x, const Dims& dims) {
  const Value largest = x.reduce(ScalarOp::Max, dims);
  const Value masked = largest == -std::numeric_limits<double>::infinity();
  const Value weights = exp(x - where(masked, 0, largest), allows_approximation(x));
  return weights * where(masked, 0, 1 / sum(weights, dims));
}

Dims normalized_dims(const Call& call, Value x, int position) {
  return dim_range(x.rank() - static_cast<int>(call.integers(position).size()), x.rank());
}

Dims dims_of_weight_norm(const Call& call, int position, Value direction, Value length) {
  const int rank = direction.rank();
  const int64_t kept = call.constant(position);
  decline_unless(rank > 1 && (kept == 0 || kept == rank - 1) && is_float(direction.dtype()) &&
                 length.dtype() == direction.dtype());
  Shape sizes(rank, 1);
  sizes[kept] = direction.size(static_cast<int>(kept));
  decline_unless(length.sizes() == sizes);
  return kept == 0 ? dim_range(1, rank) : dim_range(0, rank - 1);
}

Dims batch_dims(Value x) {
  Dims dims = dim_range(0, x.rank());
  dims.erase(dims.begin() + 1);
  return dims;
}

Value parameter(const Call& call, int position, double absent) {
  const DType dtype = math_dtype(call.dtype());
  return call.has(position) ? call.operand(position, dtype) : call.full(absent, dtype);
}

Value along_channels(Value values, Value x) {
  for (int dim = 2; dim < x.rank(); ++dim) values = values.unsqueeze(values.rank());
  return values;
}

Value in_groups(Value x, const Expr& groups) {
  Shape sizes = x.sizes();
  sizes[1] = floor_div(sizes[1], groups);
  sizes.insert(sizes.begin() + 1, groups);
  Shape map = index_of(sizes);
  map[2] += map[1] * sizes[2];
  map.erase(map.begin() + 1);
  return x.view(sizes, map);
}

Rules softmax_rules() {
  return {
      {"_softmax", softmax},
      {"_log_softmax", log_softmax},
      {"fusile.log_softmax_statistics.default", log_softmax_statistics},
      {"_safe_softmax", safe_softmax},
  };
}

Rules normalization_rules() {
  return {
      {"native_layer_norm", layer_norm},
      {"_weight_norm_interface", weight_norm},
      {"_fused_rms_norm", rms_norm},
      {"native_group_norm", group_norm},
      {"_native_batch_norm_legit_no_training _batch_norm_no_update", inference_batch_norm},
      {"_native_batch_norm_legit_functional", functional_batch_norm},
      {"_native_batch_norm_legit.no_stats", batch_norm_without_statistics},
      {"_batch_norm_with_update_functional", batch_norm_with_update},
      {"native_batch_norm cudnn_batch_norm", batch_norm_in_either_mode},
  };
}

}  // namespace fusile::aten
