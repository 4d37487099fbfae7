#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fusile {

/// The memory that a tensor's elements take up. It borrows its numbers.
struct Footprint {
  const void* first = nullptr;
  int64_t element_bytes = 1;
  std::span<const int64_t> sizes = {};
  std::span<const int64_t> strides = {};
  bool is_written = false;
};

/// Two tensors, by position, that may share a byte.
struct Overlap {
  size_t written;
  size_t other;
};

/// Leaves out tensors that only interleave, such as two bands of a matrix's columns. One at null overlaps nothing.
std::vector<Overlap> find_overlaps(std::span<const Footprint> tensors);

}  // namespace fusile
