#include "frontend/aten/eager_strides.h"

#include <algorithm>
#include <numeric>

namespace fusile::aten {
namespace {

/// Dimensions, from the innermost.
using Order = std::vector<size_t>;

Order row_major(size_t rank) {
  Order order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

Integers packed(const Integers& sizes, const Order& order) {
  Integers strides(sizes.size());
  int64_t step = 1;
  for (const size_t dim : order) strides[dim] = std::exchange(step, step * sizes[dim]);
  return strides;
}

bool is_packed(const Layout& layout, const Order& order) {
  const Integers wanted = packed(layout.first, order);
  return std::ranges::all_of(order,
                             [&](size_t dim) { return layout.first[dim] == 1 || layout.second[dim] == wanted[dim]; });
}

bool is_dense(const Layout& layout) {
  Order order = row_major(layout.first.size());
  std::ranges::stable_sort(order, {}, [&](size_t dim) { return layout.second[dim]; });
  return is_packed(layout, order);
}

/// Positive if `inner` should go outside `outer`, by the first operand that can tell them apart. 0 if none can.
int64_t compare(const Integers& sizes, const std::vector<Layout>& operands, size_t inner, size_t outer) {
  for (const Layout& operand : operands) {
    const size_t added = sizes.size() - operand.first.size();
    const auto stride = [&](size_t dim) {
      return dim >= added && operand.first[dim - added] == sizes[dim] ? operand.second[dim - added] : 0;
    };
    if (stride(inner) == 0 || stride(outer) == 0) continue;
    if (stride(inner) != stride(outer)) return stride(inner) - stride(outer);
    if (sizes[inner] > sizes[outer]) return 1;
  }
  return 0;
}

/// That is no total order, so the algorithm matters: an insertion sort that passes over undecided pairs.
Integers sorted_by_strides(const Integers& sizes, const std::vector<Layout>& operands) {
  Order order = row_major(sizes.size());
  for (size_t start = 1; start < order.size(); ++start) {
    for (size_t moving = start, other = start; other-- > 0;) {
      const int64_t verdict = compare(sizes, operands, order[other], order[moving]);
      if (verdict < 0) break;
      if (verdict > 0) std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  return packed(sizes, order);
}

}  // namespace

Integers strides_of_loop(const Integers& sizes, const std::vector<Layout>& operands) {
  const auto all_are = [&](const auto& holds) { return std::ranges::all_of(operands, holds); };
  if (all_are([&](const Layout& operand) { return operand.first == sizes; })) {
    for (const Order& order : {row_major(sizes.size()), Order{1, 3, 2, 0}}) {
      if (order.size() == sizes.size() && all_are([&](const Layout& operand) { return is_packed(operand, order); }))
        return packed(sizes, order);
    }
    if (all_are([&](const Layout& operand) { return operand == operands[0]; }) && is_dense(operands[0]))
      return operands[0].second;
  }
  return sorted_by_strides(sizes, operands);
}

Integers strides_of_copy(const Layout& source) {
  return is_dense(source) ? source.second : sorted_by_strides(source.first, {source});
}

}  // namespace fusile::aten
