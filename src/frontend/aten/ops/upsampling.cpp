// Resizing, one dimension at a time. Positions in the input are computed in floating point, with eager's roundings.

#include <algorithm>
#include <bit>

#include "frontend/aten/ops/indexing.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// One dimension that is resized.
struct Resampling {
  int dim;
  Expr from;
  Expr to;
  std::optional<double> factor;  ///< the user's, which is used in place of `to / from`
};

/// Innermost first. The factors are the arguments from `factors` on.
std::vector<Resampling> axes_of(const Call& call, int factors) {
  std::vector<Resampling> axes;
  for (int dim = call.rank() - 1; dim >= 2; --dim) {
    Resampling axis{dim, call.tensor(0).size(dim), call.sizes()[dim], std::nullopt};
    if (const int position = factors + dim - 2; call.has(position) && call.real(position) > 0) {
      axis.factor = call.real(position);
    }
    axes.push_back(axis);
  }
  return axes;
}

/// Some of eager's kernels ignore the factor when the sizes are in this ratio, and some do not.
void decline_if_ambiguous(const Resampling& axis, int ratio) {
  decline_unless(axis.factor.value_or(ratio) == ratio || known_less(axis.to, axis.from * ratio) ||
                 known_less(axis.from * ratio, axis.to));
}

/// The distance in the input between neighbours in the result.
Value step_of(const Call& call, const Resampling& axis, DType dtype, bool align_corners) {
  const auto number = [&](const Expr& value) { return call.iota(value, {}).to(dtype); };
  if (align_corners) return number((axis.from - 1) * min(axis.to - 1, 1)) / number(max(axis.to - 1, 1));
  return axis.factor ? call.full(1 / *axis.factor, dtype) : number(axis.from) / number(axis.to);
}

Value positions_of(const Call& call, const Resampling& axis, DType dtype) {
  return call.narrow_iota(index_of({axis.to})[0], {axis.to}).to(dtype);
}

/// `x` at whole `positions`, which are floats and may lie outside it.
Value read(const Call& call, Value x, const Resampling& axis, Value positions) {
  const Value last = call.narrow_iota(axis.from - 1, {});
  return look_up(x, axis.dim, minimum(maximum(positions.to(last.dtype()), 0), last));
}

/// How often each element is repeated, if that is a power of two, with which floats are exact.
std::optional<int64_t> exact_repeats(const Resampling& axis) {
  const std::optional<int64_t> repeats = exact_div(axis.to, axis.from).value_or(0).constant();
  if (!repeats || !std::has_single_bit(static_cast<uint64_t>(*repeats))) return std::nullopt;
  return !axis.factor || *axis.factor == static_cast<double>(*repeats) ? repeats : std::nullopt;
}

/// Where the centres of the result's elements lie in the input. The CPU has two kernels, which round them differently:
/// one for images that are small or have their channels innermost, and a general one.
Value centres(const Call& call, const Resampling& axis, Value step) {
  const Value middle = positions_of(call, axis, DType::Float32) + 0.5;
  const TensorMeta& image = call.traced(0).meta;
  Dims channels_last = dim_range(0, call.rank());
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  const bool has_channels_innermost =
      call.rank() > 3 && same_strides(image.sizes, image.layout.strides, dense_strides(image.sizes, channels_last));
  if (!call.on_cpu()) return middle * step;
  Value is_direct = has_channels_innermost ? call.iota(image.sizes[1], {}) > 3 : call.full(0.0, DType::Bool);
  if (call.rank() == 4) is_direct = is_direct | (call.iota(call.sizes()[2] + call.sizes()[3], {}) <= 128);
  return where(is_direct, middle * step, maximum(fma(middle, step, -0.5), 0) + 0.5);
}

/// `is_exact` looks up the centre of each element of the result, and not its start.
auto nearest(bool is_exact) {
  return [=](const Call& call) {
    Value x = call.tensor(0);
    for (const Resampling& axis : axes_of(call, 2)) {
      if (const auto repeats = exact_repeats(axis)) {
        Shape sizes = x.sizes();
        sizes[axis.dim] = axis.to;
        Shape map = index_of(sizes);
        map[axis.dim] = floor_div(map[axis.dim], *repeats);
        x = x.view(sizes, map);
        continue;
      }
      decline_if_ambiguous(axis, 1);
      decline_if_ambiguous(axis, 2);
      decline_unless(!call.on_cpu() || x.dtype() != DType::Float64);  // its kernels differ in the step's precision
      const Value step = step_of(call, axis, DType::Float32, /*align_corners=*/false);
      x = read(call, x, axis, is_exact ? centres(call, axis, step) : positions_of(call, axis, DType::Float32) * step);
    }
    return x;
  };
}

/// The weights of consecutive elements, for a point that lies `t` past the last one of their first half.
using Filter = Values (*)(Value t);

Values linear(Value t) { return {1 - t, t}; }

/// Keys's cubic convolution.
Values cubic(Value t) {
  constexpr double kA = -0.75;
  const auto inner = [](Value d) { return fma(fma(d, kA + 2, -(kA + 3)) * d, d, 1); };
  const auto outer = [](Value d) { return fma(fma(fma(d, kA, -5 * kA), d, 8 * kA), d, -4 * kA); };
  return {outer(t + 1), inner(t), inner(1 - t), outer((1 - t) + 1)};
}

Value interpolate_along(const Call& call, Value x, const Resampling& axis, Filter filter) {
  const DType dtype = math_dtype(call.dtype());
  const bool align_corners = call.flag(2);
  const Value step = step_of(call, axis, dtype, align_corners);
  const Value position = positions_of(call, axis, dtype);
  Value source = align_corners ? position * step : fma(position + 0.5, step, -0.5);
  if (filter == linear) source = maximum(source, 0);
  const Values weights = filter(source - floor(source));

  std::optional<Value> total;
  int64_t offset = 1 - std::ssize(weights) / 2;
  for (Value weight : weights) {
    while (weight.rank() < x.rank() - axis.dim) weight = weight.unsqueeze(1);
    const Value neighbour = read(call, x, axis, floor(source) + offset++);
    total = total ? fma(neighbour, weight, *total) : neighbour * weight;
  }
  return total.value();
}

auto interpolate(Filter filter) {
  return [=](const Call& call) {
    decline_unless(is_float(call.dtype()));
    Value x = call.tensor(0);
    for (const Resampling& axis : axes_of(call, 3)) {
      if (!call.flag(2)) decline_if_ambiguous(axis, 1);
      if (axis.from != axis.to) x = interpolate_along(call, x, axis, filter);
    }
    return x;
  };
}

}  // namespace

Rules upsampling_rules() {
  return {
      {"upsample_nearest1d upsample_nearest2d upsample_nearest3d", nearest(/*is_exact=*/false)},
      {"_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", nearest(/*is_exact=*/true)},
      {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d", interpolate(linear)},
      {"upsample_bicubic2d", interpolate(cubic)},
  };
}

}  // namespace fusile::aten
