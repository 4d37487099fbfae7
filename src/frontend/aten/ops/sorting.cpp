// Sorting short rows, as in routing tokens to experts. It takes more comparisons than a library's sort, but only
// reductions, which vectorise and fuse. Of equal elements, the earlier comes first.

#include "frontend/aten/ops/indexing.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// Counting takes time quadratic in the row.
constexpr int64_t kMaxCounted = 64;
/// Selecting takes two passes over the row for each result.
constexpr int64_t kMaxSelected = 8;
constexpr int64_t kMaxSearched = 512;

Value positions_along(const Call& call, const Shape& sizes, int dim) {
  return call.narrow_iota(index_of(sizes)[dim], sizes);
}

/// An element's rank is the number of those that come before it.
Values by_counting(const Call& call, Value x, int dim, bool descending) {
  decline_unless(x.size(dim).constant().value_or(kMaxCounted + 1) <= kMaxCounted && x.dtype() != DType::Bool);
  // Adding zero makes -0.0 equal to 0.0.
  const Value keys = is_float(x.dtype()) ? as_keys(x + 0) : x;
  const Value own = keys.unsqueeze(dim + 1);
  const Value other = keys.unsqueeze(dim);
  const Shape pairs = broadcast_sizes(own.sizes(), other.sizes());
  const Value is_earlier = positions_along(call, pairs, dim + 1) < positions_along(call, pairs, dim);
  const Value comes_first = (descending ? other > own : other < own) | ((other == own) & is_earlier);
  const Value ranks = sum(comes_first.to(DType::Int32), {dim + 1}).squeeze({dim + 1}).unsqueeze(dim);

  Shape places = pairs;
  places[dim] = call.sizes()[dim];
  const Value sources = where(ranks == positions_along(call, places, dim), positions_along(call, places, dim + 1), 0);
  const Value indices = sources.reduce(ScalarOp::Max, {dim + 1}).squeeze({dim + 1});
  return {gather_along(x, dim, indices), indices};
}

Values by_selecting(const Call& call, Value x, int dim, bool descending, int64_t count) {
  const Value keys = descending ? as_keys(x) : ~as_keys(x);
  const Value positions = positions_along(call, x.sizes(), dim);
  Value is_left = call.full(int64_t{1}, DType::Bool);
  Values values;
  Values indices;
  while (std::ssize(values) < count) {
    const Value best = where(is_left, keys, call.full(identity_of(ScalarOp::Max, keys.dtype()), keys.dtype()))
                           .reduce(ScalarOp::Max, {dim});
    values.push_back(from_keys(descending ? best : ~best, x.dtype()));
    indices.push_back(where(is_left & (keys == best), positions, kMaxSearched).reduce(ScalarOp::Min, {dim}));
    is_left = is_left & (positions != indices.back());
  }
  return {cat(values, dim), cat(indices, dim)};
}

/// Integers and 16-bit floats tie too often, and unsorted results would come in another order than eager's.
Values top(const Call& call) {
  const Value x = call.tensor(0);
  decline_unless(x.rank() > 0 && is_float(x.dtype()) && !is_half(x.dtype()) && call.flag(4));
  const int dim = call.dim(2, x.rank());
  const int64_t count = call.constant(1);
  const bool is_short = x.size(dim).constant().value_or(kMaxSearched + 1) <= kMaxSearched;
  return is_short && count <= kMaxSelected ? by_selecting(call, x, dim, call.flag(3), count)
                                           : by_counting(call, x, dim, call.flag(3));
}

/// The dimension is argument `first`, and the direction the next.
auto sorting(int first) {
  return [=](const Call& call) {
    const Value x = call.tensor(0);
    decline_unless(x.rank() > 0);
    return by_counting(call, x, call.dim(first, x.rank()), call.flag(first + 1));
  };
}

}  // namespace

Rules sorting_rules() { return {{"topk", top}, {"sort", sorting(1)}, {"sort.stable", sorting(2)}}; }

}  // namespace fusile::aten
