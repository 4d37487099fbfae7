// Matrix products and convolutions, each of which becomes a Dot. A later pass decides what computes it.

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// Of the tensors in these arguments.
Value dot_of(const Call& call, op::Dot dot, const std::vector<int>& positions) {
  const TensorMeta& result = call.results()[0];
  decline_unless(is_float(result.dtype));
  dot.fallback = {.library = call.settings().library, .strides = result.layout.strides};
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
  Shape left = call.sizes();
  Shape right = left;
  left[rank - 1] = right[rank - 2] = call.tensor(first).size(rank - 1);
  call.tensor(first).require_sizes(left);
  call.tensor(first + 1).require_sizes(right);
}

Value product(const Call& call) {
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

Value convolution(const Call& call) {
  const size_t pixel_dims = call.rank() - 2;
  decline_unless(call.rank() > 2 && call.tensor(0).rank() == call.rank() && call.tensor(1).rank() == call.rank());
  // One number stands for all dimensions.
  const auto by_dim = [&](int position) {
    const Shape given = call.integers(position);
    decline_unless(given.size() == 1 || given.size() == pixel_dims);
    return given.size() == 1 ? Shape(pixel_dims, given[0]) : given;
  };
  op::Dot::Window window{by_dim(3), by_dim(4), by_dim(5), call.integer(8)};
  if (call.flag(6)) window.output_padding = by_dim(7);
  if (call.has(2)) call.tensor(2).require_sizes({call.sizes()[1]});
  return dot_of(call, {window}, call.has(2) ? std::vector{0, 1, 2} : std::vector{0, 1});
}

}  // namespace

Rules matmul_rules() {
  return {{"mm bmm", product}, {"addmm baddbmm", product_with_addend}, {"convolution", convolution}};
}

}  // namespace fusile::aten
