#include "index/shape.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "index/polynomial.h"
#include "support/error.h"

namespace fusile {
namespace {

std::vector<int> all_dims(size_t rank) {
  std::vector<int> dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

}  // namespace

bool is_empty(const Shape& sizes) { return std::ranges::find(sizes, Expr(0)) != sizes.end(); }

std::vector<int64_t> hinted(const Shape& sizes) {
  std::vector<int64_t> values;
  for (const Expr& size : sizes) values.push_back(size.hint());
  return values;
}

Expr element_count(const Shape& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Expr(1), std::multiplies());
}

Shape index_variables(Role role, const Shape& sizes, int first_id) {
  Shape index;
  index.reserve(sizes.size());
  for (const Expr& size : sizes) index.push_back(Expr::variable(role, first_id++, size));
  return index;
}

bool mentions(const Shape& index, const Expr& variable) {
  return std::ranges::any_of(index,
                             [&](const Expr& entry) { return std::ranges::count(variables(entry), variable) > 0; });
}

Expr dot(const Shape& index, const Shape& strides) {
  FUSILE_CHECK(index.size() == strides.size(), "[", join(index), "] and [", join(strides), "]");
  Polynomial sum;
  for (size_t d = 0; d < index.size(); ++d) sum = add(sum, multiply(expand(index[d]), expand(strides[d])));
  return simplify(std::move(sum));
}

Shape contiguous_strides(const Shape& sizes) { return dense_strides(sizes, all_dims(sizes.size())); }

Shape dense_strides(const Shape& sizes, std::span<const int> order) {
  FUSILE_CHECK(order.size() == sizes.size());
  Shape strides(sizes.size());
  Expr stride = 1;
  for (size_t next = order.size(); next-- > 0;) {
    const int d = order[next];
    strides[d] = stride;
    if (sizes[d] != 0) stride *= sizes[d];  // as PyTorch lays out an empty tensor
  }
  return strides;
}

std::vector<int> stride_order(const Shape& strides) {
  std::vector<int> order = all_dims(strides.size());
  std::ranges::stable_sort(order, std::greater(), [&](int d) { return strides[d].hint(); });
  return order;
}

bool is_dense(const Shape& sizes, const Shape& strides) {
  if (is_empty(sizes)) return true;
  std::vector<int> left = all_dims(sizes.size());
  std::erase_if(left, [&](int d) { return sizes[d] == 1; });
  Expr covered = 1;
  while (!left.empty()) {
    const auto next = std::ranges::find_if(left, [&](int d) { return strides[d] == covered; });
    if (next == left.end()) return false;
    covered *= sizes[*next];
    left.erase(next);
  }
  return true;
}

bool same_strides(const Shape& sizes, const Shape& left, const Shape& right) {
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1 && left[d] != right[d]) return is_empty(sizes);
  }
  return true;
}

Expr span_of(const Shape& sizes, const Shape& strides) {
  if (is_dense(sizes, strides)) return element_count(sizes);
  Expr span = 1;
  Expr occupied = 1;  // 0 if the tensor is empty
  for (size_t d = 0; d < sizes.size(); ++d) {
    span += (sizes[d] - 1) * max(strides[d], -strides[d]);
    occupied = min(occupied, sizes[d]);
  }
  return span * occupied;
}

Expr flatten_index(const Shape& index, const Shape& sizes) { return dot(index, contiguous_strides(sizes)); }

Shape unflatten_index(const Expr& position, const Shape& sizes) {
  Shape index(sizes.size());
  const auto leading = std::ranges::find_if(sizes, [](const Expr& size) { return size != 1; }) - sizes.begin();
  if (leading == std::ssize(sizes)) return index;
  Expr rest = position;
  for (auto d = std::ssize(sizes) - 1; d > leading; --d) {
    auto [quotient, remainder] = divide(rest, sizes[d]);
    index[d] = std::move(remainder);
    rest = std::move(quotient);
  }
  index[leading] = rest;
  return index;
}

std::optional<Strided> as_strided(const Expr& address, const Shape& index) {
  Strided result{{}, address};
  for (const Expr& variable : index) {
    const std::optional<Linear> linear = linear_in(result.offset, variable);
    if (!linear) return std::nullopt;
    for (const Expr& other : variables(linear->coefficient)) {
      if (std::ranges::find(index, other) != index.end()) return std::nullopt;
    }
    result.strides.push_back(linear->coefficient);
    result.offset = linear->rest;
  }
  return result;
}

}  // namespace fusile
