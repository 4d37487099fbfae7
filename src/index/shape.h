#pragma once

#include <optional>
#include <span>
#include <vector>

#include "index/expr.h"

namespace fusile {

/// One expression per dimension: sizes, strides or an index.
using Shape = std::vector<Expr>;

/// What eager checks of symbolic sizes, and tracing does not. A call fails unless `violation` is zero or less.
struct RuntimeAssert {
  Expr violation;
  std::string message;
};

/// Whether a size is the constant 0.
bool is_empty(const Shape& sizes);
Expr element_count(const Shape& sizes);
/// The value of each entry when every size has its hint.
std::vector<int64_t> hinted(const Shape& sizes);
/// The index that is variable `first_id + d` of `role` along each dimension d.
Shape index_variables(Role role, const Shape& sizes, int first_id = 0);
/// Whether an entry of the index holds the variable.
bool mentions(const Shape& index, const Expr& variable);
/// The sum of `index[d] * strides[d]`.
Expr dot(const Shape& index, const Shape& strides);

Shape contiguous_strides(const Shape& sizes);
/// Strides without gaps that nest the dimensions in `order`, outermost first.
Shape dense_strides(const Shape& sizes, std::span<const int> order);
/// The dimensions from the largest stride to the smallest, by their hints. Ties keep their order.
std::vector<int> stride_order(const Shape& strides);
/// Whether the strides are proven to have neither gaps nor overlaps.
bool is_dense(const Shape& sizes, const Shape& strides);
/// Whether two sets of strides address the same elements: dimensions of size 1 do not count.
bool same_strides(const Shape& sizes, const Shape& left, const Shape& right);
/// How many elements lie between the first and the last, both included. Zero if the tensor is empty.
Expr span_of(const Shape& sizes, const Shape& strides);

/// The position of `index` in row-major order, and its inverse for a position in range.
Expr flatten_index(const Shape& index, const Shape& sizes);
Shape unflatten_index(const Expr& position, const Shape& sizes);

/// `offset + dot(index, strides)`.
struct Strided {
  Shape strides;
  Expr offset;
};
/// `address` as a linear function of the variables in `index`, if it is one. A constant entry gets stride 0.
std::optional<Strided> as_strided(const Expr& address, const Shape& index);

}  // namespace fusile
