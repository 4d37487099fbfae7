#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "index/shape.h"
#include "reference/element.h"

namespace fusile::reference {

/// One number per dimension: sizes, strides or an index.
using Numbers = std::vector<int64_t>;

/// `shape` when each symbolic size is `symbols[id]`.
Numbers evaluate(const Shape& shape, std::span<const int64_t> symbols);
int64_t dot(const Numbers& index, const Numbers& strides);
/// Visits every index, in row-major order.
void for_each_index(const Numbers& sizes, const std::function<void(const Numbers&)>& visit);

/// Strided memory on the host. Copies share it.
struct Tensor {
  DType dtype;
  Numbers sizes;
  Numbers strides;
  std::byte* data;
  std::shared_ptr<void> owner = {};  ///< empty if the memory is borrowed

  /// Memory that starts `offset` elements past a multiple of 64 bytes, and ends with the last element, so that a
  /// sanitizer sees any access beyond it. Every byte is `kUnwritten`.
  static Tensor allocate(DType dtype, Numbers sizes, Numbers strides, int64_t offset = 0);
  static constexpr std::byte kUnwritten{0x5a};

  /// From the first element to the last, gaps included.
  std::span<std::byte> bytes() const;
  Scalar get(const Numbers& index) const;
  /// `value` is converted to the dtype.
  void set(const Numbers& index, Scalar value) const;
};

/// What a tensor should hold.
struct Values {
  DType dtype = DType::Opaque;
  Numbers sizes;
  std::vector<Element> elements;  ///< in row-major order

  const Element& at(const Numbers& index) const;
};
Values values_of(const Tensor& tensor);

/// Describes the first elements of `actual` that are wrong. Empty if none is.
std::string mismatch(const Values& expected, const Tensor& actual);

}  // namespace fusile::reference
