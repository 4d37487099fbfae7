// For y[l] = sum over k of x[s * l + k - p] * w[k], in each channel:
//
//     dw[k] = sum over l of g[l] * x[s * l + k - p]
//     dx[i] = sum over k of g[(i + p - k) / s] * w[k], for the k with which that division is exact

#include "frontend/aten/ops/depthwise_backward.h"

#include "graph/dot.h"

namespace fusile::aten {
namespace {

/// As many as a stencil takes, in all and along one dimension.
constexpr int64_t kMaxFilterTaps = 128;
constexpr int64_t kMaxFilterSide = 32;
/// A tile must span a whole stride.
constexpr int64_t kMaxFilterStride = 4;

Shape with_taps(Shape sizes, const Value& filters) {
  for (int dim = 2; dim < filters.rank(); ++dim) sizes.push_back(filters.size(dim));
  return sizes;
}

Value image_gradient(const Call& call, const op::Dot::Window& window) {
  Value gradient = call.tensor(0);
  Value filters = call.tensor(2);
  const int rank = gradient.rank();
  const Shape sizes = with_taps(call.tensor(1).sizes(), filters);
  const Shape index = index_of(sizes);
  // Vectors that run along the channels of the gradient run along those of the filters too.
  if (call.traced(0).meta.layout.strides[kChannels] == 1) {
    const Shape strides = strides_with_innermost(0, filters.sizes(), contiguous_strides(filters.sizes()));
    filters = filters.with(filters.graph().add(
        {op::Apply{ScalarOp::Copy}, filters.dtype(), filters.device(), filters.sizes(), {filters.id()}, strides}));
  }
  Shape result{index[0], index[kChannels]};
  Shape tap{index[kChannels], 0};
  Expr misses = 0;
  for (int dim = 2; dim < rank; ++dim) {
    const Expr& stride = window.strides[dim - 2];
    const Expr& padding = window.padding[dim - 2];
    const Expr before = max(ceil_div(window.dilation[dim - 2] * (filters.size(dim) - 1) - padding, stride), 0);
    const Expr after = max(floor_div(sizes[dim] - 1 + padding, stride) + 1 - gradient.size(dim), 0);
    gradient = padded(gradient, dim, before, after, call.full(0.0, gradient.dtype()));
    tap.push_back(index[rank + dim - 2]);
    const Division place =
        divide(index[dim] + padding + before * stride - tap.back() * window.dilation[dim - 2], stride);
    result.push_back(place.quotient);
    misses += place.remainder;
  }
  const Value products = gradient.view(sizes, result) * filters.view(sizes, tap);
  const Dims taps = dim_range(rank, static_cast<int>(sizes.size()));
  return sum(misses == 0 ? products : where(call.narrow_iota(misses, sizes) <= 0, products, 0), taps).squeeze(taps);
}

Value filter_gradient(const Call& call, const op::Dot::Window& window, const Dims& summed) {
  const Value gradient = call.tensor(0);
  Value image = call.tensor(1);
  const int rank = image.rank();
  const Shape sizes = with_taps(gradient.sizes(), call.tensor(2));
  const Shape index = index_of(sizes);
  Shape pixel{index[0], index[kChannels]};
  for (int dim = 2; dim < rank; ++dim) {
    image = image.with(image.graph().zero_padded(image.id(), dim, window.padding[dim - 2]));
    pixel.push_back(index[dim] * window.strides[dim - 2] + index[rank + dim - 2] * window.dilation[dim - 2]);
  }
  const Value products = gradient.view(sizes, {index.begin(), index.begin() + rank}) * image.view(sizes, pixel);
  return sum(products, summed).squeeze(summed).unsqueeze(1);
}

}  // namespace

Values depthwise_backward_by_windows(const Call& call, const op::Dot::Window& window) {
  const Value filters = call.tensor(2);
  Shape sizes = call.tensor(1).sizes();
  for (int dim = 2; dim < filters.rank(); ++dim) {
    const Expr& stride = window.strides[dim - 2];
    decline_unless(filters.size(dim).constant().value_or(kMaxFilterSide + 1) <= kMaxFilterSide &&
                   stride.constant().value_or(kMaxFilterStride + 1) <= kMaxFilterStride);
    const Expr reach = window.dilation[dim - 2] * (filters.size(dim) - 1);
    sizes[dim] = floor_div(sizes[dim] + 2 * window.padding[dim - 2] - reach - 1, stride) + 1;
  }
  decline_unless(element_count(with_taps({}, filters)).hint() <= kMaxFilterTaps && !is_empty(filters.sizes()) &&
                 !is_empty(sizes) && !is_empty(call.tensor(1).sizes()));
  call.tensor(0).require_sizes(sizes);

  Dims summed = dim_range(1, filters.rank());
  summed[0] = 0;
  const std::vector<bool> wanted = call.flags(10);
  Values gradients;
  if (wanted.at(0)) gradients.push_back(image_gradient(call, window));
  if (wanted.at(1)) gradients.push_back(filter_gradient(call, window, summed));
  if (wanted.at(2)) gradients.push_back(sum(call.tensor(0), summed).squeeze(summed));
  decline_unless(gradients.size() == call.results().size());
  return gradients;
}

}  // namespace fusile::aten
