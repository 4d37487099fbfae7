// Matrix products, as sums over one more dimension than their result has: of float32 on the CPU, and tiny ones on a
// GPU.

#include <algorithm>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// Fewer products than this take ATen about as long as calling it does, and are not worth compiling.
constexpr int64_t kMinProducts = 1 << 15;
/// A plain reduction makes this many on a GPU in less time than the host takes to call cuBLAS.
constexpr int64_t kMaxGpuProducts = 1 << 18;

/// An operand, with the index into it given the result's index and the position along the depth.
struct Factor {
  Value value;
  std::function<Shape(const Shape& index, const Expr& k)> map;
};

Value sum_of_products(const Call& call, const Factor& left, const Factor& right, const Expr& depth) {
  using enum Settings::Matmul;
  Shape sizes = call.sizes();
  sizes.push_back(depth);
  const Shape index = index_of(sizes);
  decline_unless(depth != 0);
  if (!call.on_cpu()) {
    decline_unless(call.settings().generates_tiny_gpu_products && is_float(call.dtype()) &&
                   known_at_most(element_count(sizes), kMaxGpuProducts));
    const auto spread = [&](const Factor& factor) {
      decline_unless(factor.value.dtype() == call.dtype());
      return factor.value.view(sizes, factor.map(index, index.back()));
    };
    return sum(spread(left) * spread(right), {call.rank()}).squeeze({call.rank()});
  }

  const Settings::Matmul choice = call.settings().matmul;
  decline_unless(choice == Generated || (choice == GeneratedUnlessTiny && element_count(sizes).hint() >= kMinProducts));
  decline_unless(call.dtype() == DType::Float32);
  const auto spread = [&](const Factor& factor) {
    const Node& node = factor.value.graph()[factor.value.id()];
    decline_unless(node.dtype == DType::Float32 && !node.is<op::Constant>() && !node.is<op::Iota>());
    return factor.value.view(sizes, factor.map(index, index.back())).id();
  };
  return left.value.with(left.value.graph().sum_of_products(spread(left), spread(right), call.rank()))
      .squeeze({call.rank()});
}

/// Of the matrices, or batches of them, in arguments `first` and the next.
Value product(const Call& call, int first) {
  const Value left = call.tensor(first);
  const Value right = call.tensor(first + 1);
  const int rank = call.rank();
  const Expr depth = left.size(rank - 1);
  const auto with = [&](Shape shape, int dim, const Expr& entry) {
    shape.resize(rank);
    shape[dim] = entry;
    return shape;
  };
  left.require_sizes(with(call.sizes(), rank - 1, depth));
  right.require_sizes(with(call.sizes(), rank - 2, depth));
  return sum_of_products(call, {left, [&](const Shape& index, const Expr& k) { return with(index, rank - 1, k); }},
                         {right, [&](const Shape& index, const Expr& k) { return with(index, rank - 2, k); }}, depth);
}

/// With a `beta` of zero, not even a NaN in the addend shows.
Value product_with_addend(const Call& call) {
  decline_unless(call.tensor(0).dtype() == call.dtype() && call.real(4) != 0);
  const Value addend = call.tensor(0).broadcast(call.sizes());
  const double beta = call.real(3);
  const Value scaled = call.real(4) == 1 ? product(call, 1) : product(call, 1) * call.real(4);
  return beta == 0 ? scaled : beta == 1 ? scaled + addend : fma(addend, beta, scaled);
}

/// With a kernel of one pixel.
Value convolution(const Call& call) {
  Value image = call.tensor(0);
  const Value weight = call.tensor(1);
  const Shape kernel = weight.sizes();
  const auto all_are = [](const Shape& numbers, int value) {
    return std::ranges::count(numbers, value) == std::ssize(numbers);
  };
  decline_unless(call.on_cpu() && image.rank() == call.rank() && weight.rank() == call.rank() &&
                 all_are({kernel.begin() + 2, kernel.end()}, 1));
  decline_unless(all_are(call.integers(4), 0) && !call.flag(6) && call.integer(8) == 1 && image.size(1) == kernel[1]);

  if (const Shape strides = call.integers(3); !all_are(strides, 1)) {
    for (int dim = 2; dim < call.rank(); ++dim)
      image = image.slice(dim, 0, call.sizes()[dim], strides[std::min<size_t>(dim - 2, strides.size() - 1)]);
    // The pixels that count are brought together, so that vectors run on from one row of them into the next.
    image = image.with(image.graph().apply(ScalarOp::Copy, {image.id()}));
  }
  const auto of_weight = [&](const Shape& index, const Expr& k) {
    Shape map{index[1], k};
    map.resize(call.rank());
    return map;
  };
  const auto of_image = [&](Shape index, const Expr& k) {
    index.pop_back();
    index[1] = k;
    return index;
  };
  if (call.has(2)) {
    decline_unless(call.tensor(2).dtype() == call.dtype());
    call.tensor(2).require_sizes({kernel[0]});
  }
  const Value sums = sum_of_products(call, {weight, of_weight}, {image, of_image}, kernel[1]);
  return call.has(2) ? sums + call.tensor(2).view(call.sizes(), {index_of(call.sizes())[1]}) : sums;
}

}  // namespace

Rules matmul_rules() {
  return {
      {"mm bmm", [](const Call& call) { return product(call, 0); }},
      {"addmm baddbmm", product_with_addend},
      {"convolution", convolution},
  };
}

}  // namespace fusile::aten
