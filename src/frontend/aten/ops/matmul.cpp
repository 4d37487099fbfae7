// Matrix products and convolutions, each of which becomes a Dot. A later pass decides what computes it.

#include <algorithm>

#include "frontend/aten/ops/depthwise_backward.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// Of the tensors in these arguments.
Value dot_of(const Call& call, op::Dot dot, const std::vector<int>& positions) {
  const TensorMeta& result = call.results()[0];
  decline_unless(is_float(result.dtype));
  dot.fallback = {.library = call.settings().library, .strides = result.layout.strides};
  // Dynamo does not guard cuDNN's own setting, so convolutions are never told.
  dot.allows_tf32 = call.settings().allows_tf32 && !dot.window && !call.on_cpu() && result.dtype == DType::Float32;
  std::vector<ValueId> operands;
  for (const int position : positions) {
    const TensorMeta& meta = call.traced(position).meta;
    decline_unless(meta.dtype == result.dtype && meta.device == result.device);
    operands.push_back(call.tensor(position).id());
    dot.fallback->operand_strides.push_back(meta.layout.strides);
  }
  const Value first = call.tensor(positions[0]);
  return first.with(first.graph().add({std::move(dot), result.dtype, result.device, result.sizes, operands}));
}

/// Of the matrices, or batches of them, in arguments `first` and the next.
void require_matrices(const Call& call, int first) {
  const int rank = call.rank();
  decline_unless(call.tensor(first).rank() == rank);
  Shape left = call.sizes();
  Shape right = left;
  left[rank - 1] = right[rank - 2] = call.tensor(first).size(rank - 1);
  call.tensor(first).require_sizes(left);
  call.tensor(first + 1).require_sizes(right);
}

Value plain_product(const Call& call) {
  require_matrices(call, 0);
  return dot_of(call, {}, {0, 1});
}

Value product_with_addend(const Call& call) {
  require_matrices(call, 1);
  const Value addend = call.tensor(0);
  const int added = call.rank() - addend.rank();
  decline_unless(added >= 0);
  for (int dim = 0; dim < addend.rank(); ++dim)
    decline_unless(addend.size(dim) == 1 || addend.size(dim) == call.sizes()[added + dim]);
  return dot_of(call, {.alpha = call.real(4), .beta = call.real(3)}, {1, 2, 0});
}

/// Of the strides, padding and dilation from argument `first` on, then whether it is transposed, by how much, and
/// groups.
op::Dot::Window window_of(const Call& call, int first, int rank) {
  const size_t pixel_dims = rank - 2;
  // One number stands for all dimensions.
  const auto by_dim = [&](int position) {
    const Shape given = call.integers(position);
    decline_unless(given.size() == 1 || given.size() == pixel_dims);
    return given.size() == 1 ? Shape(pixel_dims, given[0]) : given;
  };
  op::Dot::Window window{by_dim(first), by_dim(first + 1), by_dim(first + 2), call.integer(first + 5)};
  for (size_t dim = 0; dim < pixel_dims; ++dim) {
    call.tensor(0).require_at_most(1, min(window.strides[dim], window.dilation[dim]),
                                   "a stride or a dilation is not positive");
    call.tensor(0).require_at_most(0, window.padding[dim], "the padding is negative");
  }
  if (call.flag(first + 3)) window.output_padding = by_dim(first + 4);
  return window;
}

Value convolution(const Call& call) {
  decline_unless(call.rank() > 2 && call.tensor(0).rank() == call.rank() && call.tensor(1).rank() == call.rank());
  if (call.has(2)) call.tensor(2).require_sizes({call.sizes()[1]});
  return dot_of(call, {window_of(call, 3, call.rank())}, call.has(2) ? std::vector{0, 1, 2} : std::vector{0, 1});
}

/// It is the convolution of the result's gradient with the mirrored filters.
Value depthwise_image_gradient(const Call& call, Value gradient, op::Dot::Window window) {
  const Value filters = call.tensor(2);
  Shape mirrored = index_of(filters.sizes());
  for (int dim = 2; dim < filters.rank(); ++dim) {
    mirrored[dim] = filters.size(dim) - 1 - mirrored[dim];
    Expr& padding = window.padding[dim - 2];
    padding = window.dilation[dim - 2] * (filters.size(dim) - 1) - padding;
    decline_unless(known_at_most(0, padding));
  }
  const Shape sizes = call.tensor(1).sizes();
  return gradient.with(gradient.graph().add({op::Dot{window},
                                             gradient.dtype(),
                                             gradient.device(),
                                             sizes,
                                             {gradient.id(), filters.view(filters.sizes(), mirrored).id()}}));
}

/// Each tap is a sum of its own, and all share one pass over the image.
Value depthwise_filter_gradient(const Call& call, Value gradient, const op::Dot::Window& window, const Dims& summed) {
  const Shape sizes = call.tensor(2).sizes();
  const Shape taps(sizes.begin() + 2, sizes.end());
  Value image = call.tensor(1);
  for (int dim = 2; dim < image.rank(); ++dim)
    image = image.with(image.graph().zero_padded(image.id(), dim, window.padding[dim - 2]));
  std::vector<Value> sums;
  for (int64_t tap = 0; tap < element_count(taps).hint(); ++tap) {
    Value shifted = image;
    const Shape place = unflatten_index(tap, taps);
    for (int dim = 2; dim < image.rank(); ++dim)
      shifted = shifted.slice(dim, place[dim - 2] * window.dilation[dim - 2], gradient.size(dim));
    sums.push_back(sum(gradient * shifted, summed).reshape({sizes[0], 1}));
  }
  return cat(sums, 1).reshape(sizes);
}

/// As `aten.mm`, which is its fallback.
Value matrix_product(const Call& call, Value left, Value right) {
  const Shape sizes{left.size(0), right.size(1)};
  op::Dot dot;
  dot.fallback = {call.settings().library,
                  {contiguous_strides(left.sizes()), contiguous_strides(right.sizes())},
                  contiguous_strides(sizes)};
  return left.with(left.graph().add({std::move(dot), left.dtype(), left.device(), sizes, {left.id(), right.id()}}));
}

/// Whether the windows are single pixels, or cut the image into patches as a vision transformer's first layer does.
/// Narrow patches would be gathered, which takes three times as long as the library.
bool reads_patches(const Call& call, const op::Dot::Window& window) {
  constexpr int64_t kMinWidth = 8;
  const Value image = call.tensor(1);
  const Value filters = call.tensor(2);
  const Value gradient = call.tensor(0);
  bool fits = window.groups == 1 && image.size(1) == filters.size(1) && gradient.size(0) == image.size(0) &&
              gradient.size(1) == filters.size(0) && !is_empty(image.sizes()) && !is_empty(filters.sizes());
  for (int dim = 2; dim < image.rank(); ++dim) {
    fits &= window.strides[dim - 2] == filters.size(dim) && window.padding[dim - 2] == 0 &&
            window.dilation[dim - 2] == 1 && gradient.size(dim) * filters.size(dim) == image.size(dim);
  }
  const Shape taps = fits ? filters.squeeze({0, 1}).sizes() : Shape();
  return fits && (element_count(taps) == 1 || taps.back().hint() >= kMinWidth);
}

/// No pixel is in two patches, so this is the backward of a linear layer with a row for each patch.
Values patches_backward(const Call& call) {
  const Value image = call.tensor(1);
  const Value filters = call.tensor(2);
  const int rank = image.rank();
  // The image as [batch, channels, rows, taps, columns, taps], and from there as [batch, rows, columns, channels, ...].
  Shape cut{image.size(0), image.size(1)};
  Dims order{0};
  Dims within{1};
  for (int dim = 2; dim < rank; ++dim) {
    order.push_back(static_cast<int>(cut.size()));
    within.push_back(order.back() + 1);
    cut.insert(cut.end(), {call.tensor(0).size(dim), filters.size(dim)});
  }
  order.insert(order.end(), within.begin(), within.end());
  const Value patches = image.reshape(cut).permute(order);

  Dims channels_last = dim_range(0, rank);
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  const Shape pixels = call.tensor(0).squeeze({1}).sizes();
  const Shape filter = filters.squeeze({0}).sizes();
  const Value rows = call.tensor(0).permute(channels_last).reshape({element_count(pixels), filters.size(0)});
  const std::vector<bool> wanted = call.flags(10);
  Values gradients;
  if (wanted.at(0)) {
    Dims back(order.size());
    for (int dim = 0; dim < std::ssize(order); ++dim) back[order[dim]] = dim;
    const Value flat = matrix_product(call, rows, filters.reshape({filters.size(0), element_count(filter)}));
    gradients.push_back(flat.reshape(patches.sizes()).permute(back).reshape(image.sizes()));
  }
  if (wanted.at(1)) {
    const Value flat = patches.reshape({element_count(pixels), element_count(filter)});
    gradients.push_back(matrix_product(call, rows.permute({1, 0}), flat).reshape(filters.sizes()));
  }
  if (wanted.at(2)) gradients.push_back(sum(rows, {0}).squeeze({0}));
  decline_unless(gradients.size() == call.results().size());
  return gradients;
}

/// Of a depthwise convolution, which on the CPU must have few taps and no stride. And there, of one of patches.
Values convolution_backward(const Call& call) {
  constexpr int64_t kMaxTaps = 9;
  const Value image = call.tensor(1);
  const Value filters = call.tensor(2);
  decline_unless(image.rank() > 2 && filters.rank() == image.rank() && call.tensor(0).rank() == image.rank());
  const op::Dot::Window window = window_of(call, 4, image.rank());
  decline_unless(!window.output_padding && math_dtype(image.dtype()) == DType::Float32 &&
                 filters.dtype() == image.dtype() && call.tensor(0).dtype() == image.dtype());
  if (call.on_cpu() && reads_patches(call, window)) return patches_backward(call);
  const Expr& channels = window.groups;
  decline_unless(image.size(1) == channels && filters.size(0) == channels && filters.size(1) == 1);
  if (!call.on_cpu()) return depthwise_backward_by_windows(call, window);
  decline_unless(floor_div(element_count(filters.sizes()), channels).constant().value_or(kMaxTaps + 1) <= kMaxTaps);
  Shape sizes = image.sizes();
  Dims summed = dim_range(1, image.rank());
  summed[0] = 0;
  for (int dim = 2; dim < image.rank(); ++dim) {
    decline_unless(window.strides[dim - 2] == 1 && filters.size(dim).constant() &&
                   known_at_most(0, window.padding[dim - 2]));
    sizes[dim] += 2 * window.padding[dim - 2] - window.dilation[dim - 2] * (filters.size(dim) - 1);
  }
  decline_unless(!is_empty(sizes) && call.tensor(0).sizes() == sizes);

  // It is read beside the image, so it had better lie as that does.
  const Shape strides = dense_strides(sizes, stride_order(call.traced(1).meta.layout.strides));
  const Value gradient = image.with(image.graph().add(
      {op::Apply{ScalarOp::Copy}, image.dtype(), image.device(), sizes, {call.tensor(0).id()}, strides}));
  const std::vector<bool> wanted = call.flags(10);
  Values gradients;
  if (wanted.at(0)) gradients.push_back(depthwise_image_gradient(call, gradient, window));
  if (wanted.at(1)) gradients.push_back(depthwise_filter_gradient(call, gradient, window, summed));
  if (wanted.at(2)) gradients.push_back(sum(gradient, summed).squeeze(summed));
  decline_unless(gradients.size() == call.results().size());
  return gradients;
}

}  // namespace

Rules matmul_rules() {
  return {{"mm bmm", plain_product},
          {"addmm baddbmm", product_with_addend},
          {"convolution", convolution},
          {"convolution_backward", convolution_backward}};
}

}  // namespace fusile::aten
